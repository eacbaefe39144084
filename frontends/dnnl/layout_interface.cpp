// The C functions of memory descriptors.
#include <cstring>

#include "layout.hpp"

using namespace kiln::dnnl;
using kiln::Dims;

namespace {

Dims dims_of(const dnnl_dim_t* values, int count) {
  require(count >= 0 && count <= DNNL_MAX_NDIMS, "the rank is {}, expected 0 to {}", count, DNNL_MAX_NDIMS);
  return count ? Dims(&at(values), values + count) : Dims();
}

/// What a blob holds.
struct Blob {
  int64_t signature;
  Dims dims, padded, strides, block_sizes, block_axes;
  dnnl_data_type_t type;
  dnnl_format_kind_t kind;
  int64_t offset, packed_bytes;
  uint64_t packed_format;
};
constexpr int64_t blob_signature = 0x31'6e'6c'69'6b;

}  // namespace

// oneDNN exports these without declaring them.
extern "C" DNNL_API dnnl_status_t dnnl_memory_desc_create_with_string_tag(dnnl_memory_desc_t* memory_desc, int ndims,
                                                                          const dnnl_dims_t dims,
                                                                          dnnl_data_type_t data_type, const char* tag) {
  return hand_out(memory_desc, [&] {
    const std::string_view letters = &at(tag);
    return ndims == 0 || letters == "undef" ? Layout() : Layout::tagged(dims_of(dims, ndims), data_type, letters);
  });
}

extern "C" DNNL_API dnnl_status_t dnnl_memory_desc_set_data_type(dnnl_memory_desc_t memory_desc,
                                                                 dnnl_data_type_t data_type) {
  return guarded([&] { at(memory_desc).type = data_type; });
}

dnnl_status_t dnnl_memory_desc_create_with_tag(dnnl_memory_desc_t* memory_desc, int ndims, const dnnl_dims_t dims,
                                               dnnl_data_type_t data_type, dnnl_format_tag_t tag) {
  return dnnl_memory_desc_create_with_string_tag(memory_desc, ndims, dims, data_type, dnnl_fmt_tag2str(tag));
}

dnnl_status_t dnnl_memory_desc_create_with_strides(dnnl_memory_desc_t* memory_desc, int ndims, const dnnl_dims_t dims,
                                                   dnnl_data_type_t data_type, const dnnl_dims_t strides) {
  return hand_out(memory_desc, [&] {
    if (ndims == 0) return Layout();
    const Dims sizes = dims_of(dims, ndims);
    return strides ? Layout::strided(sizes, data_type, dims_of(strides, ndims)) : Layout::dense(sizes, data_type);
  });
}

dnnl_status_t dnnl_memory_desc_create_host_scalar(dnnl_memory_desc_t* memory_desc, dnnl_data_type_t data_type) {
  return hand_out(memory_desc, [&] {
    Layout layout = Layout::dense({1}, data_type);
    layout.kind = dnnl_format_kind_host_scalar;
    return layout;
  });
}

dnnl_status_t dnnl_memory_desc_clone(dnnl_memory_desc_t* memory_desc, const_dnnl_memory_desc_t existing_memory_desc) {
  return hand_out(memory_desc, [&] { return at(existing_memory_desc); });
}

dnnl_status_t dnnl_memory_desc_destroy(dnnl_memory_desc_t memory_desc) { return destroy(memory_desc); }

dnnl_status_t dnnl_memory_desc_create_submemory(dnnl_memory_desc_t* memory_desc,
                                                const_dnnl_memory_desc_t parent_memory_desc, const dnnl_dims_t dims,
                                                const dnnl_dims_t offsets) {
  return hand_out(memory_desc, [&] {
    const Layout& parent = at(parent_memory_desc);
    return parent.part(dims_of(dims, parent.rank()), dims_of(offsets, parent.rank()));
  });
}

dnnl_status_t dnnl_memory_desc_reshape(dnnl_memory_desc_t* out_memory_desc, const_dnnl_memory_desc_t in_memory_desc,
                                       int ndims, const dnnl_dims_t dims) {
  return hand_out(out_memory_desc, [&] { return at(in_memory_desc).reshaped(dims_of(dims, ndims)); });
}

dnnl_status_t dnnl_memory_desc_permute_axes(dnnl_memory_desc_t* out_memory_desc,
                                            const_dnnl_memory_desc_t in_memory_desc, const int* permutation) {
  return hand_out(out_memory_desc, [&] {
    const Layout& layout = at(in_memory_desc);
    return layout.with_axes_at({&at(permutation), permutation + layout.rank()});
  });
}

dnnl_status_t dnnl_memory_desc_get_blob(uint8_t* blob, size_t* size, const_dnnl_memory_desc_t memory_desc) {
  return guarded([&] {
    const Layout& layout = at(memory_desc);
    if (!blob) return void(at(size) = sizeof(Blob));
    // Equal descriptors give equal bytes, which callers use as keys.
    Blob fields;
    std::memset(static_cast<void*>(&fields), 0, sizeof fields);
    const auto fill = [](Dims& to, const Dims& from) { std::ranges::copy(from, std::back_inserter(to)); };
    fill(fields.dims, layout.dims), fill(fields.padded, layout.padded), fill(fields.strides, layout.strides);
    fill(fields.block_sizes, layout.block_sizes), fill(fields.block_axes, layout.block_axes);
    fields.signature = blob_signature, fields.type = layout.type, fields.kind = layout.kind,
    fields.offset = layout.offset;
    fields.packed_bytes = layout.packed_bytes, fields.packed_format = layout.packed_format;
    std::memcpy(blob, &fields, sizeof fields);
  });
}

dnnl_status_t dnnl_memory_desc_create_with_blob(dnnl_memory_desc_t* memory_desc, const uint8_t* blob) {
  return hand_out(memory_desc, [&] {
    require(std::memcmp(&at(blob), &blob_signature, sizeof blob_signature) == 0, "the blob was not made by Kiln");
    Blob fields;
    std::memcpy(&fields, blob, sizeof fields);
    return Layout{
        fields.dims,        fields.type,        fields.kind,       fields.padded, Dims::filled(fields.dims.size(), 0),
        fields.strides,     fields.block_sizes, fields.block_axes, fields.offset, fields.packed_format,
        fields.packed_bytes};
  });
}

dnnl_status_t dnnl_memory_desc_query_v2(const_dnnl_memory_desc_t memory_desc, dnnl_query_t what, int, void* result) {
  if (!memory_desc || !result) return dnnl_invalid_arguments;
  const Layout& layout = *memory_desc;
  const auto answer = [&]<class T>(const T& value, bool is_known = true) {
    if (is_known) *static_cast<T*>(result) = value;
    return is_known ? dnnl_success : dnnl_invalid_arguments;
  };
  const bool has_strides = !layout.strides.empty();
  switch (what) {
    case dnnl_query_ndims_s32: return answer(layout.rank());
    case dnnl_query_dims: return answer(layout.dims.begin());
    case dnnl_query_data_type: return answer(layout.type);
    case dnnl_query_submemory_offset_s64: return answer(layout.offset);
    case dnnl_query_padded_dims: return answer(layout.padded.begin());
    case dnnl_query_padded_offsets: return answer(layout.padded_offsets.begin());
    case dnnl_query_format_kind: return answer(layout.kind);
    case dnnl_query_strides: return answer(layout.strides.begin(), has_strides);
    case dnnl_query_inner_nblks_s32: return answer(layout.block_sizes.size(), has_strides);
    case dnnl_query_inner_blks: return answer(layout.block_sizes.begin(), has_strides);
    case dnnl_query_inner_idxs: return answer(layout.block_axes.begin(), has_strides);
    case dnnl_query_num_handles_s32: return answer(1);
    case dnnl_query_sparse_encoding:
    case dnnl_query_nnz_s64: return dnnl_invalid_arguments;
    default: return dnnl_unimplemented;
  }
}

dnnl_status_t dnnl_memory_desc_query(const_dnnl_memory_desc_t memory_desc, dnnl_query_t what, void* result) {
  return dnnl_memory_desc_query_v2(memory_desc, what, 0, result);
}

int dnnl_memory_desc_equal(const_dnnl_memory_desc_t lhs, const_dnnl_memory_desc_t rhs) {
  return lhs == rhs || (lhs && rhs && *lhs == *rhs);
}

size_t dnnl_memory_desc_get_size(const_dnnl_memory_desc_t memory_desc) {
  return memory_desc ? memory_desc->bytes() : 0;
}

size_t dnnl_memory_desc_get_size_v2(const_dnnl_memory_desc_t memory_desc, int index) {
  return index == 0 ? dnnl_memory_desc_get_size(memory_desc) : 0;
}

size_t dnnl_data_type_size(dnnl_data_type_t data_type) { return (bits_of(data_type) + 7) / 8; }
