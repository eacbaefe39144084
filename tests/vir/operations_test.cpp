// Every operation on every type, in generated code and in the interpreter, against expr::evaluate.
#include <algorithm>
#include <numeric>
#include <random>

#include "support.hpp"

namespace kiln::cpu::vir {
namespace {

/// Runs one operation over all pairs of special values. `types` are those of its arguments.
void check(Op op, DType type, const std::vector<DType>& types, uint64_t bits = 0) {
  const int lanes = std::min(lanes_of(type), lanes_of(types[0]));
  const size_t period = special_values(types[0]).size(), count = (period * 64 / lanes + 1) * lanes;
  std::array<std::vector<Bits>, 3> values;
  std::array<std::vector<uint8_t>, 3> inputs;
  for (size_t k = 0; k < types.size(); ++k) {
    const std::vector<Bits> specials = special_values(types[k]);
    inputs[k].resize(count * size_of(types[k]));
    for (size_t i = 0; i < count; ++i) {
      values[k].push_back(specials[(k == 0 ? i : k == 1 ? i / period : i * 7 + i / period) % specials.size()]);
      expr::store_element(types[k], &inputs[k][i * size_of(types[k])], values[k][i]);
    }
  }
  for (std::vector<Bits>& list : values) list.resize(count);

  // Each argument in turn is the one that may fold into a memory operand; at last none is.
  for (size_t foldable = 0; foldable <= types.size(); ++foldable) {
    Builder b;
    std::array<Reg, 3> args;
    for (size_t k = 0; k < types.size(); ++k) {
      args[k] = b.load(types[k], {b.argument(static_cast<int>(k))}, lanes);
      if (k != foldable) args[k] = b.variable(args[k]);
    }
    b.store(type, {b.argument(3)}, b.op(op, type, args[0], args[1], args[2], bits), lanes);
    const Function function = std::move(b).finish();

    for (bool interpret : {false, true}) {
      const Kernel kernel(function, "operation", interpret);
      for (size_t start = 0; start < count; start += lanes) {
        VectorBytes output;
        std::array<int64_t, 4> arguments = {0, 0, 0, word(output.data())};
        for (size_t k = 0; k < types.size(); ++k) arguments[k] = word(&inputs[k][start * size_of(types[k])]);
        kernel(arguments.data());
        for (size_t lane = 0, i = start; lane < static_cast<size_t>(lanes); ++lane, ++i) {
          const Bits expected =
              expr::evaluate({op, type, {}, bits}, types[0], values[0][i], values[1][i], values[2][i]);
          const Bits actual = expr::load_element(type, &output[lane * size_of(type)]);
          const auto apart = [&](Op step, Bits x, Bits y) { return expr::evaluate({step, type}, type, x, y, 0); };
          const bool rounds_twice =
              op == Op::fma && !machine().fuses_multiply_add &&
              same(type, actual, apart(Op::add, apart(Op::mul, values[0][i], values[1][i]), values[2][i]));
          ASSERT_TRUE(rounds_twice || same(type, actual, expected))
              << to_string(function) << "interpreted: " << interpret << std::hex << ", of " << values[0][i] << ' '
              << values[1][i] << ' ' << values[2][i] << " gave " << actual << ", expected " << expected;
        }
      }
    }
  }
}

TEST(Operations, Arithmetic) {
  for (DType type : {f32, f64, s32, s64}) {
    for (Op op : {Op::add, Op::sub, Op::mul, Op::div}) check(op, type, {type, type});
    check(Op::fma, type, {type, type, type});
  }
  for (DType type : {s32, s64}) check(Op::rem, type, {type, type});
  for (DType type : {f32, f64})
    for (Op op : {Op::sqrt, Op::floor, Op::ceil, Op::round, Op::trunc}) check(op, type, {type});
}

TEST(Operations, BitsComparisonsAndChoices) {
  for (DType type : {f32, f64, s32, s64, boolean}) {
    for (Op op : {Op::bit_and, Op::bit_or, Op::bit_xor, Op::min, Op::max}) check(op, type, {type, type});
    for (Op op : {Op::equal, Op::not_equal, Op::less, Op::less_equal}) check(op, boolean, {type, type});
    check(Op::select, type, {boolean, type, type});
  }
}

TEST(Operations, Shifts) {
  for (DType type : {s32, s64})
    for (Op op : {Op::shift_left, Op::shift_right, Op::shift_right_signed})
      for (int places : {0, 1, 17, 31, 8 * size_of(type) - 1}) check(op, type, {type}, places);
}

TEST(Operations, Conversions) {
  for (DType from : {f32, f64, s32, s64})
    for (DType to : {f32, f64, s32, s64}) {
      check(Op::convert, to, {from});
      if (size_of(from) == size_of(to)) check(Op::bitcast, to, {from});
    }
  for (DType storage : {f16, bf16, s8, u8, s16, u16})
    check(Op::narrow, expr::compute_type(storage), {expr::compute_type(storage)}, static_cast<uint64_t>(storage));
}

TEST(Operations, DotProducts) {
  std::mt19937 random(1);
  const int lanes = lanes_of(s32);
  for (const auto& [a_type, b_type] : {std::pair{u8, s8}, {s8, u8}, {s8, s8}, {u8, u8}, {s16, s16}, {bf16, bf16}})
    for (int trial = 0; trial < 24; ++trial) {
      const DType type = expr::compute_type(a_type);
      const int size = size_of(a_type);
      const bool repeats_a = trial % 3 == 1, repeats_b = trial % 3 == 2;
      // The ends of the ranges would saturate a narrow sum. Small whole floats have exact sums in any order.
      const auto draw = [&] {
        const auto bits = static_cast<uint32_t>(random());
        if (type == f32) return expr::bits_of(f32, static_cast<int>(bits % 200) - 100);
        const uint32_t sign = 1U << (8 * size - 1);
        return Bits{std::array{bits, sign, sign - 1, UINT32_MAX}[random() % 4]};
      };
      VectorBytes x, y, start;
      for (int at = 0; at < max_vector_bytes; at += size) {
        expr::store_element(a_type, &x[at], draw());
        expr::store_element(b_type, &y[at], draw());
        if (at % 4 == 0) expr::store_element(type, &start[at], draw());
      }
      Builder b;
      const auto operand = [&](int index, bool repeats) {
        return repeats ? b.broadcast(s32, {b.argument(index)}) : b.load(s32, {b.argument(index)}, lanes);
      };
      const Reg sum = b.variable(b.load(type, {b.argument(2)}, lanes)), first = operand(0, repeats_a);
      b.dot(sum, a_type, first, b_type, operand(1, repeats_b));
      b.store(type, {b.argument(2)}, sum, lanes);
      VectorBytes sums = start;
      Kernel(std::move(b).finish(), "dot", trial % 4 == 0)(std::array{word(&x), word(&y), word(&sums)}.data());

      const auto value = [&](DType storage, const uint8_t& at) {
        return static_cast<int64_t>(expr::number_of(type, expr::load_element(storage, &at)));
      };
      for (int at = 0; at < 4 * lanes; at += 4) {
        int64_t expected = value(type, start[at]);
        for (int k = 0; k < 4; k += size)
          expected += value(a_type, x[(repeats_a ? 0 : at) + k]) * value(b_type, y[(repeats_b ? 0 : at) + k]);
        ASSERT_EQ(value(type, sums[at]), static_cast<int32_t>(expected)) << name_of(a_type) << name_of(b_type) << trial;
      }
    }
}

TEST(Operations, PairsOfBytesAndShortSums) {
  const int lanes = lanes_of(s32);
  std::array<uint8_t, max_vector_bytes> x, y;
  for (int i = 0; i < max_vector_bytes; ++i)
    x[i] = static_cast<uint8_t>(i * 37 + 200), y[i] = static_cast<uint8_t>(i - 32);
  for (const bool interpret : {false, true}) {
    Builder b;
    const Reg sums = b.variable(b.constant(s32, 0x00050005));
    const bool has_sums = interpret || machine().dots.short_sums;
    if (has_sums) b.short_dot(sums, b.load(s32, {b.argument(0)}, lanes), b.load(s32, {b.argument(1)}, lanes));
    for (int64_t i = 0; const Reg result : {b.load_pairs(u8, {b.argument(0)}, machine().lanes()),
                                            b.load_pairs(s8, {b.argument(0)}, machine().lanes()), sums})
      b.store(s32, {b.argument(2), max_vector_bytes * i++}, result, lanes);
    std::array<std::array<int16_t, 2 * max_lanes>, 3> results;
    Kernel(std::move(b).finish(), "pairs", interpret)(std::array{word(&x), word(&y), word(&results)}.data());
    for (int i = 0; i < 2 * lanes; ++i) {
      EXPECT_EQ(results[0][i], x[i]);
      EXPECT_EQ(results[1][i], static_cast<int8_t>(x[i]));
      EXPECT_EQ(results[2][i], 5 + has_sums * (x[2 * i] * (2 * i - 32) + x[2 * i + 1] * (2 * i - 31)));
    }
  }
}

TEST(Operations, MatrixProducts) {
  std::mt19937 random(1);
  const int64_t lanes = lanes_of(s32), rows = lanes - 1;
  for (const auto& [a_type, b_type] : {std::pair{u8, s8}, {s8, u8}, {s8, s8}, {u8, u8}, {bf16, bf16}}) {
    const DType type = expr::compute_type(a_type);
    const int64_t size = size_of(a_type), group = 4 / size;
    std::array<VectorBytes, max_lanes> x, y, sums = {};
    for (auto* matrix : {&x, &y})
      for (VectorBytes& row : *matrix)
        for (int64_t at = 0; at < max_vector_bytes; at += size)
          expr::store_element(a_type, &row[at], expr::bits_of(type, static_cast<int>(random() % 256) - 128));
    Builder b;
    const Reg stride = b.scalar(max_vector_bytes);
    b.shape_matrices({static_cast<uint8_t>(rows), 0, static_cast<uint8_t>(lanes), static_cast<uint8_t>(rows)});
    b.load_matrix(3, {b.argument(0)}, stride);
    b.load_matrix(2, {b.argument(1)}, stride);
    b.load_matrix(0, {b.argument(1)}, stride);
    b.clear_matrix(0);
    b.loop(b.scalar(2), [&, a_type = a_type, b_type = b_type] { b.matrix_dot(0, a_type, 3, b_type, 2); });
    b.store_matrix(0, {b.argument(2)}, stride);
    Kernel(std::move(b).finish(), "matrices",
           !machine().dots.matrices)(std::array{word(&x), word(&y), word(&sums)}.data());

    const auto value = [&](DType storage, const uint8_t& at) {
      return expr::number_of(type, expr::load_element(storage, &at));
    };
    for (int64_t i = 0; i < lanes; ++i)
      for (int64_t j = 0; j < lanes; ++j) {
        double expected = 0;
        for (int64_t k = 0; k < lanes * group && i < rows; ++k)
          expected += 2 * value(a_type, x[i][k * size]) * value(b_type, y[k / group][4 * j + k % group * size]);
        ASSERT_EQ(value(type, sums[i][4 * j]), expected) << name_of(a_type) << name_of(b_type);
      }
  }
}

TEST(Operations, Shuffles) {
  std::mt19937 random(1);
  for (DType type : {s32, s64}) {
    const int lanes = lanes_of(type);
    std::vector<uint64_t> numbers(lanes);
    std::iota(numbers.begin(), numbers.end(), 100);
    for (int trial = 0; trial < 400; ++trial) {
      // Regular patterns have instructions of their own.
      std::vector<int> pattern(1 + random() % lanes);
      const int step = static_cast<int>(random() % lanes);
      for (int i = 0; i < std::ssize(pattern); ++i)
        pattern[i] = std::array{i ^ step, (i + step) % lanes, i & step, static_cast<int>(random() % lanes)}[trial % 4];
      Builder b;
      b.store(type, {b.argument(0)}, b.shuffle(b.constant_lanes(type, numbers), pattern),
              static_cast<int>(pattern.size()));
      VectorBytes output;
      const int64_t argument = word(output.data());
      Kernel(std::move(b).finish(), "shuffle", trial % 7 == 0)(&argument);
      for (size_t i = 0; i < pattern.size(); ++i)
        ASSERT_EQ(expr::load_element(type, &output[i * size_of(type)]), numbers[pattern[i]])
            << testing::PrintToString(pattern);
    }
  }
}

TEST(Operations, ScalarsWithArgumentsAndImmediates) {
  const std::vector<int64_t> values = {0,        1, -1, 9, INT32_MAX, INT32_MIN, int64_t{1} << 31, -(int64_t{1} << 40),
                                       INT64_MIN};
  for (Op op : {Op::add, Op::sub, Op::mul, Op::min, Op::max})
    for (int64_t constant : values) {
      Builder b;
      const Reg x = b.argument(1), y = b.argument(2), known = b.scalar(constant);
      int64_t at = 0;
      for (Reg result :
           {b.scalar_op(op, x, y), b.scalar_op(op, x, known), b.scalar_op(op, y, x), b.scalar_op(op, known, x)})
        b.store(s64, {b.argument(0), 8 * at++}, b.splat(s64, result), 1);
      const Kernel kernel(std::move(b).finish(), "scalars");
      for (int64_t value : values) {
        std::array<int64_t, 4> output;
        kernel(std::array{word(output.data()), value, constant}.data());
        const int64_t forward = evaluate_scalar(op, value, constant), backward = evaluate_scalar(op, constant, value);
        ASSERT_EQ(output, (std::array{forward, forward, backward, backward})) << static_cast<int>(op);
      }
    }
}

}  // namespace
}  // namespace kiln::cpu::vir
