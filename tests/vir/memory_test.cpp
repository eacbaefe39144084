// Every way to reach memory, for every storage type and lane count, right beside pages that fault.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

#include "support.hpp"

namespace kiln::cpu::vir {
namespace {

/// A page of random bytes between two that may not be touched.
class GuardedPage {
 public:
  GuardedPage()
      : pages_(static_cast<uint8_t*>(mmap(nullptr, 3 * size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    EXPECT_EQ(mprotect(begin(), size_, PROT_READ | PROT_WRITE), 0);
    std::mt19937 random(2);
    std::generate(begin(), end(), [&] { return static_cast<uint8_t>(random() % 5 ? random() : 0); });
  }
  GuardedPage(const GuardedPage&) = delete;
  ~GuardedPage() { munmap(pages_, 3 * size_); }

  uint8_t* begin() const { return pages_ + size_; }
  uint8_t* end() const { return pages_ + 2 * size_; }

 private:
  size_t size_ = sysconf(_SC_PAGESIZE);
  uint8_t* pages_;
};

/// Where each lane is, in elements. None is negative, and one is 0.
using Layout = std::vector<int64_t>;

Layout spaced(int lanes, int64_t stride) {
  Layout layout;
  for (int i = 0; i < lanes; ++i) layout.push_back(stride < 0 ? (i + 1 - lanes) * stride : i * stride);
  return layout;
}

void for_each_shape(const std::function<void(DType, int)>& test) {
  for (DType storage : storage_types)
    for (int lanes = 1; lanes <= lanes_of(storage); ++lanes) {
      SCOPED_TRACE(testing::Message() << lanes << " of " << name_of(storage));
      test(storage, lanes);
    }
}

/// `load` gets the address of element 0 and `extra` as argument 2. The layouts cover all that it may read.
void check_loads(DType storage, const std::vector<Layout>& layouts, int64_t extra,
                 const std::function<std::vector<Reg>(Builder&, Address)>& load) {
  static const GuardedPage page;
  const DType type = expr::compute_type(storage);
  Builder b;
  int64_t extent = 0, at = 0;
  for (Reg result : load(b, {b.argument(0)})) {
    extent = std::max(extent, (std::ranges::max(layouts[at]) + 1) * size_of(storage));
    b.store(type, {b.argument(1), max_vector_bytes * at}, result, static_cast<int>(layouts[at].size()));
    ++at;
  }
  const Function function = std::move(b).finish();
  for (bool interpret : {false, true})
    for (const uint8_t* start : {page.begin(), page.end() - extent}) {
      std::vector<VectorBytes> output(layouts.size());
      Kernel(function, "load", interpret)(std::array{word(start), word(output.data()), extra}.data());
      for (size_t j = 0; j < layouts.size(); ++j)
        for (size_t i = 0; i < layouts[j].size(); ++i)
          ASSERT_PRED3(same, type, expr::load_element(type, &output[j][i * size_of(type)]),
                       expr::load_element(storage, start + layouts[j][i] * size_of(storage)));
    }
}

void check_store(DType storage, const Layout& layout, int64_t extra,
                 const std::function<void(Builder&, Address, Reg)>& store) {
  static const GuardedPage page;
  const DType type = expr::compute_type(storage);
  const std::vector<Bits> specials = special_values(type);
  Builder b;
  store(b, {b.argument(0)}, b.load(type, {b.argument(1)}, lanes_of(type)));
  const Function function = std::move(b).finish();
  for (bool interpret : {false, true}) {
    const Kernel kernel(function, "store", interpret);
    for (int64_t start : {0L, page.end() - page.begin() - (std::ranges::max(layout) + 1) * size_of(storage)})
      for (size_t first = 0; first < specials.size(); first += layout.size()) {
        std::vector<uint8_t> expected(page.begin(), page.end());
        VectorBytes input = {};
        for (size_t i = 0; i < layout.size(); ++i) {
          const Bits bits = specials[(first + i) % specials.size()];
          expr::store_element(type, &input[i * size_of(type)], bits);
          expr::store_element(storage, &expected[start + layout[i] * size_of(storage)], bits);
        }
        kernel(std::array{word(page.begin() + start), word(input.data()), extra}.data());
        ASSERT_TRUE(std::equal(expected.begin(), expected.end(), page.begin())) << "interpreted: " << interpret;
      }
  }
}

TEST(Memory, AdjacentLanes) {
  for_each_shape([](DType storage, int lanes) {
    check_loads(storage, {spaced(lanes, 1)}, 0,
                [&](Builder& b, Address at) { return std::vector{b.load(storage, at, lanes)}; });
    check_loads(storage, {spaced(lanes, 0)}, 0,
                [&](Builder& b, Address at) { return std::vector{b.broadcast(storage, at)}; });
    check_store(storage, spaced(lanes, 1), 0,
                [&](Builder& b, Address at, Reg value) { b.store(storage, at, value, lanes); });
  });
}

TEST(Memory, Strides) {
  for_each_shape([](DType storage, int lanes) {
    for (int64_t stride : {3, -2})
      for (bool is_known : {false, true}) {
        const Layout layout = spaced(lanes, stride);
        const int64_t bytes = stride * size_of(storage), first = layout[0] * size_of(storage);
        const auto step = [&](Builder& b) { return is_known ? b.scalar(bytes) : b.argument(2); };
        check_loads(storage, {layout}, bytes, [&](Builder& b, Address at) {
          return std::vector{b.load_strided(storage, at + first, step(b), lanes)};
        });
        check_store(storage, layout, bytes, [&](Builder& b, Address at, Reg value) {
          b.store_strided(storage, at + first, step(b), value, lanes);
        });
      }
  });
}

TEST(Memory, Gathers) {
  for_each_shape([](DType storage, int lanes) {
    for (DType type : {s32, s64}) {
      if (lanes > lanes_of(type)) continue;
      Layout layout;
      std::vector<uint64_t> offsets(lanes_of(type), 1 << 20);
      for (int i = 0; i < lanes; ++i) offsets[i] = layout.emplace_back(i * 5 % 13) - 6;
      check_loads(storage, {layout}, int64_t{6} * size_of(storage), [&](Builder& b, Address at) {
        return std::vector{b.gather(storage, {at.base, 0, b.argument(2)}, b.constant_lanes(type, offsets), lanes)};
      });
    }
  });
}

TEST(Memory, TransposedBlocks) {
  for_each_shape([](DType storage, int rows) {
    for (int columns = 1; columns <= lanes_of(storage); ++columns) {
      const int64_t pitch = columns + 3;
      std::vector<Layout> layouts(columns, spaced(rows, pitch));
      for (int j = 0; j < columns; ++j)
        for (int64_t& element : layouts[j]) element += j;
      check_loads(storage, layouts, 0, [&](Builder& b, Address at) {
        std::vector<Address> addresses(rows);
        for (int i = 0; i < rows; ++i) addresses[i] = at + i * pitch * size_of(storage);
        return b.load_transposed(storage, addresses, columns);
      });
    }
  });
}

TEST(Memory, OffsetsPast32Bits) {
  const int lanes = lanes_of(f32);
  for (int64_t far : {int64_t{INT32_MAX} - 4, int64_t{1} << 31, -(int64_t{1} << 31) - 1, int64_t{5} << 40}) {
    const auto via_far = [&](Builder& b, Address at) {
      const Reg pointer = b.variable(at.base);
      b.advance(pointer, far);
      b.prefetch({pointer, far}, 2);
      return Address{pointer, far, b.argument(2)};
    };
    check_loads(f32, {spaced(lanes - 1, 1)}, -2 * far,
                [&](Builder& b, Address at) { return std::vector{b.load(f32, via_far(b, at), lanes - 1)}; });
    check_store(f32, spaced(lanes - 1, 1), -2 * far,
                [&](Builder& b, Address at, Reg value) { b.store(f32, via_far(b, at), value, lanes - 1); });
  }
}

TEST(FarMemory, StridesPast32Bits) {
  const int lanes = lanes_of(s32);
  const int64_t stride = (int64_t{1} << 31) + 4, bytes = lanes * stride;
  auto* start =
      static_cast<uint8_t*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (start == MAP_FAILED) GTEST_SKIP() << "the address space is limited";
  for (int64_t i = 0; i < lanes; ++i) ASSERT_EQ(mprotect(start + (i << 31), 128, PROT_READ | PROT_WRITE), 0);
  std::vector<uint64_t> values(lanes), offsets(lanes_of(s64));
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] = i * stride / 4;

  for (const bool is_known : {false, true}) {
    std::iota(values.begin(), values.end(), 100 + is_known);
    Builder b;
    const Address first = {b.argument(0)};
    const Reg step = is_known ? b.scalar(stride) : b.argument(2);
    b.store_strided(s32, first, step, b.constant_lanes(s32, values), lanes);
    std::vector<Address> rows(lanes);
    for (int i = 0; i < lanes; ++i) rows[i] = first + i * stride;
    const Reg loaded[] = {b.load_strided(s32, first, step, lanes), b.load_transposed(s32, rows, 2)[0],
                          b.gather(s32, first, b.constant_lanes(s64, offsets), lanes / 2)};
    std::array<std::array<uint32_t, max_lanes>, 3> results;
    for (int64_t way = 0; way < 3; ++way) b.store(s32, {b.argument(1), way * max_vector_bytes}, loaded[way], lanes);
    Kernel(std::move(b).finish(), "far")(std::array{word(start), word(&results), stride}.data());
    for (int i = 0; i < lanes; ++i) {
      EXPECT_EQ(expr::load_element(s32, start + i * stride), values[i]);
      for (int way = 0; way < (i < lanes / 2 ? 3 : 2); ++way) EXPECT_EQ(results[way][i], values[i]);
    }
  }
  munmap(start, bytes);
}

TEST(Memory, StreamingStoresAndLocalMemory) {
  const int lanes = lanes_of(f32);
  check_store(f32, spaced(lanes, 1), 0, [&](Builder& b, Address at, Reg value) {
    const Reg small = b.local_memory(4), large = b.local_memory(10000),
              pointer = b.offset(large, 9984 - max_vector_bytes);
    b.store_streaming({pointer}, value);
    b.store(f32, {small}, b.constant(f32, 0), 1);
    b.store_streaming(at, b.load(f32, {large, 9984 - max_vector_bytes}, lanes));
  });
}

}  // namespace
}  // namespace kiln::cpu::vir
