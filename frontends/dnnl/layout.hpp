// Memory descriptors.
#pragma once

#include <memory>
#include <string>

#include "status.hpp"

namespace kiln::dnnl {
struct Packer;
using Layout = dnnl_memory_desc;

/// The words that identify something, as bytes.
struct Words : std::string {
  Words& operator<<(int64_t word) {
    append(reinterpret_cast<const char*>(&word), sizeof word);
    return *this;
  }
  Words& operator<<(const Dims& dims) {
    *this << dims.size();
    append(reinterpret_cast<const char*>(dims.begin()), dims.size() * sizeof(int64_t));
    return *this;
  }
  Words& operator<<(const Layout& layout);
};

inline constexpr int64_t run_time = DNNL_RUNTIME_DIM_VAL;

/// 0, 1, 2 and so on, and the same with axis 1 last.
Dims row_major(int rank);
Dims channels_last(int rank);
Dims part_of(const Dims& dims, int first, int end = max_rank);
Dims joined(Dims first, const Dims& second);
Dims permuted(const Dims& dims, const Dims& order);
Dims inverse(const Dims& order);

int bits_of(dnnl_data_type_t type);
constexpr bool is_byte(dnnl_data_type_t type) { return is_one_of(type, dnnl_s8, dnnl_u8); }
constexpr bool is_whole(dnnl_data_type_t type) {
  return is_one_of(type, dnnl_s8, dnnl_u8, dnnl_s4, dnnl_u4, dnnl_s32, dnnl_s64);
}

}  // namespace kiln::dnnl

/// An axis may be cut into blocks, which lie innermost. `strides` are those of the outer parts.
struct dnnl_memory_desc {
  using Dims = kiln::Dims;

  Dims dims;
  dnnl_data_type_t type = dnnl_data_type_undef;
  dnnl_format_kind_t kind = dnnl_format_kind_undef;
  Dims padded, padded_offsets, strides, block_sizes, block_axes;
  int64_t offset = 0;

  /// Opaque weights are the elements as above, and then room for the same in the format that a primitive reads.
  uint64_t packed_format = 0;
  int64_t packed_bytes = 0;
  std::shared_ptr<const kiln::dnnl::Packer> packer;

  /// A layout that is yet to be chosen.
  static dnnl_memory_desc any(const Dims& dims, dnnl_data_type_t type);
  /// Without gaps. The order of axes goes from the outermost to the innermost.
  static dnnl_memory_desc dense(const Dims& dims, dnnl_data_type_t type, const Dims& order,
                                const Dims& block_sizes = {}, const Dims& block_axes = {});
  static dnnl_memory_desc dense(const Dims& dims, dnnl_data_type_t type) {
    return dense(dims, type, kiln::dnnl::row_major(dims.size()));
  }
  /// The tag is spelled as in "aBcd16b".
  static dnnl_memory_desc tagged(const Dims& dims, dnnl_data_type_t type, std::string_view tag);
  static dnnl_memory_desc strided(const Dims& dims, dnnl_data_type_t type, const Dims& strides);
  /// Dense, with this one's order and blocks.
  dnnl_memory_desc like(const Dims& new_dims, dnnl_data_type_t new_type) const;

  int rank() const { return dims.size(); }
  bool is_any() const { return kind == dnnl_format_kind_any; }
  bool is_empty() const { return rank() == 0 || std::ranges::count(dims, 0) > 0; }
  bool is_run_time() const;
  bool is_dense() const;
  int64_t block(int axis) const;
  /// The axes by their outer strides, the largest first.
  Dims order() const;
  std::string tag() const;
  int64_t element_bytes() const;
  int64_t bytes() const;

  dnnl_memory_desc reshaped(const Dims& new_dims) const;
  /// Axis i becomes axis places[i].
  dnnl_memory_desc with_axes_at(const Dims& places) const;
  dnnl_memory_desc part(const Dims& new_dims, const Dims& starts) const;

  friend bool operator==(const dnnl_memory_desc& a, const dnnl_memory_desc& b);
};
