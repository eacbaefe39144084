#include "layout.hpp"

#include <cctype>
#include <numeric>

#include "memory.hpp"

namespace kiln::dnnl {
namespace {

int64_t times(int64_t a, int64_t b) {
  if (a == run_time || b == run_time) return run_time;
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), "a tensor's size overflows 64 bits");
  return product;
}

}  // namespace

Words& Words::operator<<(const Layout& layout) {
  // The stride of an axis of size 1 means nothing.
  Dims strides = layout.strides;
  for (int axis = 0; axis < strides.size(); ++axis)
    if (layout.padded[axis] == 1) strides[axis] = 0;
  return *this << layout.dims << layout.type << layout.kind << layout.padded << strides << layout.block_sizes
               << layout.block_axes << layout.offset << static_cast<int64_t>(layout.packed_format)
               << layout.packed_bytes;
}

Dims row_major(int rank) {
  Dims order = Dims::filled(rank, 0);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Dims channels_last(int rank) {
  Dims order = row_major(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Dims part_of(const Dims& dims, int first, int end) {
  return {dims.begin() + std::min(first, dims.size()), dims.begin() + std::clamp(end, 0, dims.size())};
}

Dims joined(Dims first, const Dims& second) {
  for (int64_t value : second) first.push_back(value);
  return first;
}

Dims permuted(const Dims& dims, const Dims& order) {
  Dims result;
  for (int64_t axis : order) result.push_back(dims[axis]);
  return result;
}

Dims inverse(const Dims& order) {
  Dims places = order;
  for (int place = 0; place < order.size(); ++place) places[order[place]] = place;
  return places;
}

int bits_of(dnnl_data_type_t type) {
  if (is_one_of(type, dnnl_s4, dnnl_u4, dnnl_f4_e2m1, dnnl_f4_e3m0)) return 4;
  if (is_byte(type) || is_one_of(type, dnnl_boolean, dnnl_f8_e4m3, dnnl_f8_e5m2, dnnl_e8m0)) return 8;
  if (is_one_of(type, dnnl_f16, dnnl_bf16)) return 16;
  return is_one_of(type, dnnl_f32, dnnl_s32) ? 32 : is_one_of(type, dnnl_f64, dnnl_s64) ? 64 : 0;
}

}  // namespace kiln::dnnl

using namespace kiln::dnnl;
using kiln::Dims;

Layout Layout::any(const Dims& dims, dnnl_data_type_t type) {
  require(bits_of(type) > 0, "the data type is {}", type);
  for (int64_t size : dims) require(size >= 0 || size == run_time, "the sizes {} hold a negative one", dims);
  return {dims, type, dnnl_format_kind_any, dims, Dims::filled(dims.size(), 0)};
}

Layout Layout::dense(const Dims& dims, dnnl_data_type_t type, const Dims& order, const Dims& block_sizes,
                     const Dims& block_axes) {
  Layout layout = any(dims, type);
  layout.kind = dnnl_blocked, layout.strides = dims, layout.block_sizes = block_sizes, layout.block_axes = block_axes;
  int64_t stride = element_count(block_sizes);
  for (int place = order.size() - 1; place >= 0; --place) {
    const int axis = static_cast<int>(order[place]);
    const int64_t block = layout.block(axis), size = dims[axis];
    const int64_t outer = size == run_time ? run_time : size / block + (size % block > 0);
    layout.padded[axis] = times(outer, block);
    layout.strides[axis] = stride;
    if (outer != 0) stride = times(stride, outer);
  }
  layout.bytes();
  return layout;
}

Layout Layout::tagged(const Dims& dims, dnnl_data_type_t type, std::string_view tag) {
  if (tag == "any") return any(dims, type);
  Dims order, block_sizes, block_axes;
  int64_t size = 0;
  for (const unsigned char letter : tag) {
    if (std::isdigit(letter) && size < INT32_MAX) {
      size = size * 10 + (letter - '0');
      continue;
    }
    const int axis = std::tolower(letter) - 'a';
    require(axis >= 0 && axis < dims.size(), "the format tag {} does not fit the sizes {}", tag, dims);
    (size ? block_axes : order).push_back(axis);
    if (size) block_sizes.push_back(std::exchange(size, 0));
  }
  require(std::ranges::is_permutation(order, row_major(dims.size())), "the format tag {} does not fit the sizes {}",
          tag, dims);
  return dense(dims, type, order, block_sizes, block_axes);
}

Layout Layout::strided(const Dims& dims, dnnl_data_type_t type, const Dims& strides) {
  Layout layout = any(dims, type);
  layout.kind = dnnl_blocked, layout.strides = strides;
  for (int64_t stride : strides)
    require(stride >= 0 || stride == run_time, "the strides {} hold a negative one", strides);
  if (layout.is_run_time() || layout.is_empty()) return layout;
  const Dims order = layout.order();
  int64_t least = 1;
  for (int place = order.size() - 1; place >= 0; --place) {
    const int64_t axis = order[place];
    if (strides[axis] == 0 || dims[axis] == 1) continue;
    require(strides[axis] >= least, "the strides {} make the elements of {} overlap", strides, dims);
    least = times(strides[axis], dims[axis]);
  }
  layout.bytes();
  return layout;
}

Layout Layout::like(const Dims& new_dims, dnnl_data_type_t new_type) const {
  if (new_dims.size() != rank() || strides.empty()) return dense(new_dims, new_type);
  return dense(new_dims, new_type, order(), block_sizes, block_axes);
}

bool Layout::is_run_time() const {
  return std::ranges::count(dims, run_time) + std::ranges::count(strides, run_time) > 0;
}

bool Layout::is_dense() const {
  const Dims usual = like(dims, type).strides;
  for (int axis = 0; axis < strides.size(); ++axis)
    if (padded[axis] > block(axis) && strides[axis] != usual[axis]) return false;
  return true;
}

int64_t Layout::block(int axis) const {
  int64_t size = 1;
  for (int i = 0; i < block_axes.size(); ++i) size *= block_axes[i] == axis ? block_sizes[i] : 1;
  return size;
}

Dims Layout::order() const {
  Dims axes = row_major(rank());
  const auto rank_of = [&](int64_t axis) {
    return std::tuple(static_cast<uint64_t>(strides[axis]), padded[axis] != block(static_cast<int>(axis)), -axis);
  };
  std::ranges::sort(axes, std::greater(), rank_of);
  return axes;
}

std::string Layout::tag() const {
  std::string letters;
  if (strides.empty()) return is_any() ? "any" : "";
  for (int64_t axis : order()) letters += static_cast<char>((block(static_cast<int>(axis)) > 1 ? 'A' : 'a') + axis);
  for (int i = 0; i < block_axes.size(); ++i) letters += text("{}{:c}", block_sizes[i], 'a' + block_axes[i]);
  return letters;
}

int64_t Layout::element_bytes() const {
  if (is_empty() || strides.empty()) return 0;
  if (is_run_time()) return run_time;
  int64_t count = element_count(block_sizes);
  for (int axis = 0; axis < rank(); ++axis)
    if (const int64_t outer = padded[axis] / block(axis); outer > 1)
      count = std::max(count, times(outer, strides[axis]));
  return bits_of(type) < 8 ? count / 2 + count % 2 : times(count, bits_of(type) / 8);
}

int64_t Layout::bytes() const { return element_bytes() + (packed_bytes ? packed_bytes + packing_margin : 0); }

Layout Layout::reshaped(const Dims& new_dims) const {
  require(rank() > 0 && !is_run_time() && is_one_of(kind, dnnl_blocked, dnnl_format_kind_any) &&
              element_count(dims) == element_count(new_dims),
          "a {} descriptor of {} can't be reshaped to {}", dnnl_fmt_kind2str(kind), dims, new_dims);
  Layout result = any(new_dims, type);
  if (is_any()) return result;
  result.kind = kind, result.offset = offset, result.block_sizes = block_sizes, result.block_axes = block_axes;
  result.strides = Dims::filled(new_dims.size(), 0);
  const auto check = [&](bool holds) { require(holds, "{} as {} can't be reshaped to {}", dims, tag(), new_dims); };
  const auto volume = [](const Dims& sizes, int first, int end) { return element_count(part_of(sizes, first, end)); };
  // From the back, the shortest runs of axes with as many elements become each other. Axes of size 1 come and go.
  int64_t stride = element_count(block_sizes);
  for (int end = rank(), new_end = new_dims.size(); end > 0 || new_end > 0;) {
    const bool is_padded_one = end > 0 && dims[end - 1] == 1 && padded[end - 1] > 1;
    if (end > 0 && padded[end - 1] == 1) {
      --end;
      continue;
    }
    if (new_end > 0 && new_dims[new_end - 1] == 1 && !is_padded_one) {
      result.strides[--new_end] = stride;
      continue;
    }
    check(end > 0 && new_end > 0);
    int first = end - 1, new_first = new_end - 1;
    while (volume(dims, first, end) != volume(new_dims, new_first, new_end)) {
      check((volume(dims, first, end) < volume(new_dims, new_first, new_end) ? --first : --new_first) >= 0);
    }
    // Only the last axis of a run may have blocks, and only one that stays as it is may have padding.
    const int64_t inner = block(end - 1);
    const bool stays = first == end - 1 && new_first == new_end - 1;
    check(stays || (padded[end - 1] == dims[end - 1] && new_dims[new_end - 1] % inner == 0));
    stride = strides[end - 1] * (padded[end - 1] / inner);
    for (int axis = end - 2; axis >= first; stride *= dims[axis--])
      check(padded[axis] == 1 || (block(axis) == 1 && strides[axis] == stride));
    if (stays) result.padded[new_first] = padded[first];
    stride = strides[end - 1];
    for (int axis = new_end - 1; axis >= new_first; --axis) {
      result.strides[axis] = stride;
      stride *= std::max<int64_t>(result.padded[axis] / (axis == new_end - 1 ? inner : 1), 1);
    }
    for (int i = 0; i < block_axes.size(); ++i)
      if (block_axes[i] == end - 1) result.block_axes[i] = new_end - 1;
    end = first, new_end = new_first;
  }
  return result;
}

Layout Layout::with_axes_at(const Dims& places) const {
  require(rank() > 0 && !is_run_time() && is_one_of(kind, dnnl_blocked, dnnl_format_kind_any) &&
              std::ranges::is_permutation(places, row_major(rank())),
          "the axes of a {} descriptor of {} can't go to {}", dnnl_fmt_kind2str(kind), dims, places);
  Layout result = *this;
  for (Dims* list : {&result.dims, &result.padded, &result.strides})
    if (!list->empty()) *list = permuted(*list, inverse(places));
  result.block_axes = permuted(places, block_axes);
  return result;
}

Layout Layout::part(const Dims& new_dims, const Dims& starts) const {
  support(kind == dnnl_blocked && !is_run_time(), "a part of a descriptor that is not blocked, or has run-time sizes");
  Layout result = *this;
  result.dims = new_dims;
  for (int axis = 0; axis < rank(); ++axis) {
    const int64_t size = new_dims[axis], start = starts[axis];
    support(size != run_time && start != run_time, "a part with run-time sizes");
    require(size >= 0 && start >= 0 && size <= dims[axis] - start, "{} from {} is not inside {}", new_dims, starts,
            dims);
    const bool reaches_end = start + size == dims[axis];
    support(start % block(axis) == 0 && (reaches_end || size % block(axis) == 0), "a part that cuts through a block");
    result.padded[axis] = reaches_end ? padded[axis] - start : size;
    result.offset += start / block(axis) * strides[axis];
  }
  return result;
}

bool operator==(const Layout& a, const Layout& b) {
  Words first, second;
  return a.dims == b.dims && (a.rank() == 0 || (first << a) == (second << b));
}
