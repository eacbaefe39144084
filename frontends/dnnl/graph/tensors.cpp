// The C functions of logical tensors, tensors and operations.
#include <cstring>

#include "graph/operation.hpp"

namespace kiln::dnnl {

bool has_shape(const Logical& tensor) {
  return tensor.ndims >= 0 && tensor.ndims <= DNNL_MAX_NDIMS &&
         std::all_of(tensor.dims, tensor.dims + tensor.ndims, [](int64_t size) { return size >= 0; });
}

Dims shape_of(const Logical& tensor) {
  require(has_shape(tensor), "the sizes of logical tensor {} are not known", tensor.id);
  return {tensor.dims, tensor.dims + tensor.ndims};
}

Layout layout_of(const Logical& tensor) {
  require(tensor.layout_type != dnnl_graph_layout_type_opaque,
          "logical tensor {} has an opaque layout, which Kiln never gives", tensor.id);
  Layout layout = Layout::dense(shape_of(tensor), tensor.data_type);
  const Dims strides(tensor.layout.strides, tensor.layout.strides + tensor.ndims);
  if (tensor.layout_type == dnnl_graph_layout_type_strided &&
      std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }))
    layout.strides = strides;
  return layout;
}

void set_layout(Logical& tensor, const Layout& layout) {
  tensor.ndims = layout.rank(), tensor.layout_type = dnnl_graph_layout_type_strided;
  std::ranges::copy(layout.dims, tensor.dims);
  std::ranges::copy(layout.strides, tensor.layout.strides);
}

}  // namespace kiln::dnnl

using namespace kiln::dnnl;

struct dnnl_graph_allocator {};

namespace {

int64_t bytes_of(const Logical& tensor) {
  require(tensor.layout_type == dnnl_graph_layout_type_strided, "logical tensor {} has no layout", tensor.id);
  return tensor.ndims == 0 ? static_cast<int64_t>(dnnl_data_type_size(tensor.data_type)) : layout_of(tensor).bytes();
}

/// With no length, one value.
template <class Stored, class T>
dnnl_status_t set_attribute(dnnl_graph_op_t op, dnnl_graph_op_attr_t name, const T* values, size_t length) {
  return guarded([&] { at(op).attributes[name] = Stored(&at(values), values + std::max<size_t>(length, 1)); });
}

}  // namespace

dnnl_status_t dnnl_graph_logical_tensor_init(Logical* tensor, size_t id, dnnl_data_type_t type, int32_t rank,
                                             dnnl_graph_layout_type_t layout, dnnl_graph_tensor_property_t property) {
  return guarded([&] {
    require(rank <= DNNL_MAX_NDIMS, "the rank is {}, expected {} at most", rank, DNNL_MAX_NDIMS);
    require(property != dnnl_graph_tensor_property_host_scalar || (rank == 0 && bits_of(type) >= 32),
            "a host scalar has rank 0, and 32 bits or more");
    at(tensor) = {.id = id, .ndims = rank, .data_type = type, .property = property, .layout_type = layout};
    std::ranges::fill(tensor->dims, DNNL_GRAPH_UNKNOWN_DIM);
    std::ranges::fill(tensor->layout.strides, DNNL_GRAPH_UNKNOWN_DIM);
  });
}

dnnl_status_t dnnl_graph_logical_tensor_init_with_dims(Logical* tensor, size_t id, dnnl_data_type_t type, int32_t rank,
                                                       const dnnl_dims_t dims, dnnl_graph_layout_type_t layout,
                                                       dnnl_graph_tensor_property_t property) {
  if (rank < 0 || (rank > 0 && !dims)) return dnnl_invalid_arguments;
  if (const dnnl_status_t status = dnnl_graph_logical_tensor_init(tensor, id, type, rank, layout, property))
    return status;
  std::copy_n(dims, rank, tensor->dims);
  if (layout == dnnl_graph_layout_type_strided && has_shape(*tensor))
    std::ranges::copy(kiln::row_major_strides(shape_of(*tensor)), tensor->layout.strides);
  return dnnl_success;
}

dnnl_status_t dnnl_graph_logical_tensor_init_with_strides(Logical* tensor, size_t id, dnnl_data_type_t type,
                                                          int32_t rank, const dnnl_dims_t dims,
                                                          const dnnl_dims_t strides,
                                                          dnnl_graph_tensor_property_t property) {
  const dnnl_status_t status =
      dnnl_graph_logical_tensor_init_with_dims(tensor, id, type, rank, dims, dnnl_graph_layout_type_strided, property);
  if (status == dnnl_success && strides) std::copy_n(strides, rank, tensor->layout.strides);
  return status;
}

dnnl_status_t dnnl_graph_logical_tensor_get_mem_size(const Logical* tensor, size_t* size) {
  return guarded([&] { at(size) = bytes_of(at(tensor)); });
}

dnnl_status_t dnnl_graph_logical_tensor_is_equal(const Logical* a, const Logical* b, uint8_t* is_equal) {
  return guarded([&] {
    const int rank = std::clamp(at(a).ndims, 0, DNNL_MAX_NDIMS),
              layout_words = a->layout_type == dnnl_graph_layout_type_strided
                                 ? rank
                                 : a->layout_type == dnnl_graph_layout_type_opaque;
    at(is_equal) = a->id == at(b).id && a->ndims == b->ndims && a->data_type == b->data_type &&
                   a->layout_type == b->layout_type && a->property == b->property &&
                   std::equal(a->dims, a->dims + rank, b->dims) &&
                   std::equal(a->layout.strides, a->layout.strides + layout_words, b->layout.strides);
  });
}

dnnl_status_t dnnl_graph_tensor_create(dnnl_graph_tensor_t* tensor, const Logical* logical, dnnl_engine_t engine,
                                       void* handle) {
  return hand_out(tensor, [&] {
    require(at(logical).property != dnnl_graph_tensor_property_host_scalar, "a host scalar has a function of its own");
    dnnl_graph_tensor made{*logical, &at(engine), handle};
    if (handle == DNNL_MEMORY_ALLOCATE) made.data = (made.owned = kiln::Tensor(kiln::u8, {bytes_of(*logical)})).data();
    return made;
  });
}

dnnl_status_t dnnl_graph_tensor_create_scalar(dnnl_graph_tensor_t* tensor, const Logical* logical, void* handle) {
  return hand_out(tensor, [&] {
    require(at(logical).property == dnnl_graph_tensor_property_host_scalar && handle != DNNL_MEMORY_ALLOCATE,
            "logical tensor {} is no host scalar", logical->id);
    dnnl_graph_tensor made{*logical, nullptr, nullptr, kiln::Tensor(kiln::s64, {1})};
    made.data =
        std::memcpy(made.owned.data(), &at(static_cast<const char*>(handle)), dnnl_data_type_size(logical->data_type));
    return made;
  });
}

dnnl_status_t dnnl_graph_tensor_set_data_handle(dnnl_graph_tensor_t tensor, void* handle) {
  return guarded([&] {
    require(at(tensor).engine != nullptr, "a host scalar has no handle");
    tensor->data = handle;
  });
}

dnnl_status_t dnnl_graph_tensor_get_data_handle(const_dnnl_graph_tensor_t tensor, void** handle) {
  return guarded([&] { at(handle) = at(tensor).engine ? tensor->data : nullptr; });
}
dnnl_status_t dnnl_graph_tensor_get_engine(const_dnnl_graph_tensor_t tensor, dnnl_engine_t* engine) {
  return guarded([&] { at(engine) = at(tensor).engine; });
}
dnnl_status_t dnnl_graph_tensor_get_logical_tensor(const_dnnl_graph_tensor_t tensor, Logical* logical) {
  return guarded([&] { at(logical) = at(tensor).logical; });
}
dnnl_status_t dnnl_graph_tensor_destroy(dnnl_graph_tensor_t tensor) { return destroy(tensor); }

// Kiln allocates its scratch itself, so the caller's functions are not kept.
dnnl_status_t dnnl_graph_allocator_create(dnnl_graph_allocator_t* allocator, dnnl_graph_host_allocate_f,
                                          dnnl_graph_host_deallocate_f) {
  return hand_out(allocator, [] { return dnnl_graph_allocator(); });
}

dnnl_status_t dnnl_graph_allocator_destroy(dnnl_graph_allocator_t allocator) { return destroy(allocator); }

dnnl_status_t dnnl_graph_make_engine_with_allocator(dnnl_engine_t* engine, dnnl_engine_kind_t kind, size_t index,
                                                    const_dnnl_graph_allocator_t) {
  return dnnl_engine_create(engine, kind, index);
}

dnnl_status_t dnnl_graph_op_create(dnnl_graph_op_t* op, size_t id, dnnl_graph_op_kind_t kind, const char* name) {
  return hand_out(op, [&] { return Operation{id, kind, name ? name : ""}; });
}

dnnl_status_t dnnl_graph_op_destroy(dnnl_graph_op_t op) { return destroy(op); }
dnnl_status_t dnnl_graph_op_add_input(dnnl_graph_op_t op, const Logical* input) {
  return guarded([&] { at(op).inputs.push_back(at(input)); });
}
dnnl_status_t dnnl_graph_op_add_output(dnnl_graph_op_t op, const Logical* output) {
  return guarded([&] { at(op).outputs.push_back(at(output)); });
}
dnnl_status_t dnnl_graph_op_get_id(const_dnnl_graph_op_t op, size_t* id) {
  return guarded([&] { at(id) = at(op).id; });
}
dnnl_status_t dnnl_graph_op_get_kind(const_dnnl_graph_op_t op, dnnl_graph_op_kind_t* kind) {
  return guarded([&] { at(kind) = at(op).kind; });
}

dnnl_status_t dnnl_graph_op_set_attr_f32(dnnl_graph_op_t op, dnnl_graph_op_attr_t name, const float* value,
                                         size_t length) {
  return set_attribute<std::vector<float>>(op, name, value, length);
}

dnnl_status_t dnnl_graph_op_set_attr_bool(dnnl_graph_op_t op, dnnl_graph_op_attr_t name, const uint8_t* value,
                                          size_t length) {
  return set_attribute<std::vector<int64_t>>(op, name, value, length);
}

dnnl_status_t dnnl_graph_op_set_attr_s64(dnnl_graph_op_t op, dnnl_graph_op_attr_t name, const int64_t* value,
                                         size_t length) {
  const bool is_empty_list = length == 0 && name >= dnnl_graph_op_attr_axes;
  return is_empty_list ? guarded([&] { at(op).attributes[name] = std::vector<int64_t>(); })
                       : set_attribute<std::vector<int64_t>>(op, name, value, length);
}

dnnl_status_t dnnl_graph_op_set_attr_str(dnnl_graph_op_t op, dnnl_graph_op_attr_t name, const char* value, size_t) {
  return guarded([&] { at(op).attributes[name] = std::string(&at(value)); });
}
