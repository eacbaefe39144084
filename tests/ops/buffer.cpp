#include "buffer.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstring>

namespace kiln::test {
namespace {

uint64_t encode(DType type, double value) {
  if (type == f64) return std::bit_cast<uint64_t>(value);
  if (!is_float(type)) return static_cast<int64_t>(value);
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (type != f16) return type == f32 ? bits : bits >> 16;
  const uint32_t sign = bits >> 31 << 15;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  const double step = ulp(f16, value);
  return sign | ((std::ilogb(step) + 24) * 1024 + static_cast<int>(std::abs(value) / step));
}

double decode(DType type, uint64_t bits) {
  if (type == f64) return std::bit_cast<double>(bits);
  if (type == boolean) return static_cast<double>(bits);
  if (!is_float(type)) return round_to(type, static_cast<double>(static_cast<int64_t>(bits)));
  if (type != f16) return std::bit_cast<float>(static_cast<uint32_t>(type == f32 ? bits : bits << 16));
  const int exponent = static_cast<int>(bits >> 10 & 31), fraction = static_cast<int>(bits & 1023);
  if (exponent == 31 && fraction != 0) return not_a_number;
  const double size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  return (bits >> 15 ? -1 : 1) * (exponent == 31 ? inf : size);
}

Dims random_strides(Random& random, const Dims& shape) {
  const int kind = random.between(0, 5);
  if (kind < 2) return row_major_strides(shape);
  if (kind == 2) return channels_last_strides(shape);
  Dims strides = shape, order = random.permutation(shape.size());
  if (kind == 3) std::ranges::sort(order, std::greater{});
  int64_t stride = random.one_in(5) ? 2 : 1;
  for (int64_t axis : order) {
    strides[axis] = shape[axis] == 1 ? random.between(-3, 3) : random.one_in(5) ? -stride : stride;
    if (shape[axis] > 1) stride *= shape[axis] + (random.one_in(3) ? random.between(1, 3) : 0);
  }
  return strides;
}

bool repeats_along(const Array& array, int axis) {
  const int64_t stride = row_major_strides(array.shape)[axis];
  for (int64_t i = 0; i < std::ssize(array.values); ++i)
    if (i / stride % array.shape[axis] > 0 && encode(f64, array.values[i]) != encode(f64, array.values[i - stride]))
      return false;
  return true;
}

}  // namespace

Dims channels_last_strides(const Dims& shape) {
  if (shape.size() < 2) return row_major_strides(shape);
  Dims moved = shape;
  std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
  Dims strides = row_major_strides(moved);
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  return strides;
}

Buffer::Buffer(Random& random, DType dtype, const Dims& shape)
    : Buffer(random, dtype, shape, random_strides(random, shape)) {}

Buffer::Buffer(Random& random, DType dtype, const Dims& shape, const Dims& strides) {
  int64_t before = 0, bytes = 0;
  if (element_count(shape) > 0) {
    bytes = size_of(dtype);
    for (int axis = 0; axis < shape.size(); ++axis) {
      const int64_t reach = (shape[axis] - 1) * strides[axis] * size_of(dtype);
      bytes += std::abs(reach);
      before -= std::min<int64_t>(reach, 0);
    }
  }
  const int64_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page, total = usable + 2 * page;
  void* memory = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mapping_.reset(memory, [total](void* start) { munmap(start, total); });
  pages_ = {static_cast<unsigned char*>(memory) + page, static_cast<size_t>(usable)};
  mprotect(pages_.data(), usable, PROT_READ | PROT_WRITE);
  view_ = {pages_.data() + before + (random.one_in(3) ? 0 : usable - bytes), dtype, shape, strides, Device::cpu()};
  std::ranges::fill(pages_, poison());
}

Buffer Buffer::input(Random& random, const Array& array, const Dims& given_strides) {
  Dims strides = given_strides;
  if (strides.empty()) {
    strides = random_strides(random, array.shape);
    for (int axis = 0; axis < array.rank(); ++axis)
      if (random.one_in(2) && repeats_along(array, axis)) strides[axis] = 0;
  }
  Buffer buffer(random, array.dtype, array.shape, strides);
  buffer.is_input_ = true;
  std::ranges::fill(buffer.pages_, buffer.poison());
  buffer.write(array);
  mprotect(buffer.pages_.data(), buffer.pages_.size(), PROT_READ);
  return buffer;
}

unsigned char* Buffer::address(const Dims& index) const {
  int64_t offset = 0;
  for (int axis = 0; axis < index.size(); ++axis) offset += index[axis] * view_.strides[axis];
  return static_cast<unsigned char*>(view_.data) + offset * size_of(view_.dtype);
}

void Buffer::write(const Array& array) const {
  size_t next = 0;
  for_each_index(view_.shape, [&](const Dims& index) {
    // Any byte but 0 is true.
    const uint64_t bits = encode(view_.dtype, array.values[next]) * (view_.dtype == boolean ? 1 + next % 255 : 1);
    std::memcpy(address(index), &bits, size_of(view_.dtype));
    ++next;
  });
}

Array Buffer::read() const {
  Array array(view_.dtype, view_.shape, {0});
  auto next = array.values.begin();
  for_each_index(view_.shape, [&](const Dims& index) {
    uint64_t bits = 0;
    std::memcpy(&bits, address(index), size_of(view_.dtype));
    *next++ = decode(view_.dtype, bits);
  });
  return array;
}

bool Buffer::is_written_exactly() const {
  const auto is_poison = [&](unsigned char byte) { return byte == poison(); };
  std::vector<unsigned char> rest(pages_.begin(), pages_.end());
  bool all_written = true;
  for_each_index(view_.shape, [&](const Dims& index) {
    const auto element = std::span(rest).subspan(address(index) - pages_.data(), size_of(view_.dtype));
    all_written &= !is_float(view_.dtype) || !std::ranges::all_of(element, is_poison);
    std::ranges::fill(element, poison());
  });
  return all_written && std::ranges::all_of(rest, is_poison);
}

}  // namespace kiln::test
