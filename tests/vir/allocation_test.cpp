// The quality of inner loops.
#include <bit>

#include "support.hpp"

namespace kiln::cpu::vir {
namespace {

class Allocation : public testing::Test {
 protected:
  void SetUp() override {
    if (!machine().target) GTEST_SKIP() << machine().note;
  }

  Reg number(float value) { return b.constant(f32, std::bit_cast<uint32_t>(value)); }
  Kernel::HotLoop hot_loop() { return Kernel(std::move(b).finish(), "allocation").hot_loop(); }

  /// Polynomials side by side, which need several times the registers that there are.
  void long_epilogue(std::vector<Reg>& values) {
    std::vector<Reg> squares, sums(values.size(), number(0.25F));
    squares.reserve(values.size());
    for (Reg value : values) squares.push_back(b.op(Op::mul, f32, value, value));
    for (float coefficient = 1; coefficient < 12; ++coefficient)
      for (size_t i = 0; i < values.size(); ++i) sums[i] = b.op(Op::fma, f32, sums[i], squares[i], number(coefficient));
    for (size_t i = 0; i < values.size(); ++i) values[i] = b.op(Op::div, f32, values[i], sums[i]);
  }

  /// A tile of a contraction with a pointer for each row, inside three more loops that have pointers of their own.
  void contraction(int rows, int vectors) {
    std::vector<Reg> outputs(rows);
    for (int i = 0; i < rows; ++i) outputs[i] = b.variable(b.argument(10 + i));
    b.loop(b.argument(0), [&] {
      b.loop(b.argument(1), [&] {
        std::vector<Reg> sums(static_cast<size_t>(rows) * vectors);
        for (Reg& sum : sums) sum = b.variable(number(0));
        const Reg weights = b.variable(b.argument(4));
        b.loop(b.argument(2), [&] {
          std::vector<Reg> inputs(rows), columns(vectors);
          for (int i = 0; i < rows; ++i) inputs[i] = b.variable(b.argument(20 + i));
          b.loop(b.argument(3), [&] {
            for (int j = 0; j < vectors; ++j) columns[j] = b.load(f32, {weights, j * bytes}, lanes);
            for (int i = 0; i < rows; ++i) {
              const Reg x = b.broadcast(f32, {inputs[i]});
              for (int j = 0; j < vectors; ++j)
                b.update(sums[i * vectors + j], Op::fma, x, columns[j], sums[i * vectors + j]);
            }
            for (Reg input : inputs) b.advance(input, b.argument(5));
            b.advance(weights, vectors * bytes);
          });
        });
        long_epilogue(sums);
        for (int i = 0; i < rows; ++i) {
          for (int j = 0; j < vectors; ++j) b.store(f32, {outputs[i], j * bytes}, sums[i * vectors + j], lanes);
          b.advance(outputs[i], b.argument(30 + i));
        }
      });
    });
    const Kernel::HotLoop loop = hot_loop();
    EXPECT_EQ(loop.spills, 0);
    EXPECT_EQ(loop.moves, 0);
    EXPECT_EQ(loop.multiply_adds, rows * vectors);
    const int loads = (is_sse ? 2 : 1) * rows + vectors, advances = rows + 1;
    EXPECT_EQ(loop.instructions, rows * vectors + loads + advances + 1);
  }

  Builder b;
  const bool is_sse = machine().isa == "sse41";  // It has no broadcast, and no unaligned memory operands.
  int lanes = lanes_of(f32);
  int64_t bytes = machine().vector_bytes;
  bool has_memory_operands = machine().isa != "neon" && !is_sse;
};

TEST_F(Allocation, TallTileHasNoOverhead) { contraction(std::min((machine().vector_registers - 3) / 2, 9), 2); }

TEST_F(Allocation, WideTileHasNoOverhead) { contraction((machine().vector_registers - 4) / 3, 3); }

TEST_F(Allocation, LoadsFoldAndDeadCodeGoes) {
  const Reg input = b.variable(b.argument(0)), sum = b.variable(number(0));
  b.loop(b.argument(1), [&] {
    const Reg x = b.load(f32, {input}, lanes);
    b.op(Op::sqrt, f32, x);
    b.assign(sum, b.op(Op::fma, f32, x, number(3), sum));
    b.advance(input, bytes);
  });
  b.store(f32, {b.argument(2)}, sum, lanes);
  EXPECT_EQ(hot_loop().instructions, has_memory_operands ? 3 : 4);
}

TEST_F(Allocation, TransposeTakesOneStepForEachDoubling) {
  b.loop(b.argument(2), [&] {
    std::vector<Address> rows(lanes);
    for (int i = 0; i < lanes; ++i) rows[i] = {b.argument(0), int64_t{1024} * i};
    for (Reg column : b.load_transposed(f32, rows, lanes)) b.store(f32, {b.argument(1)}, column, lanes);
  });
  // For each vector: a load, the shuffles and a store.
  EXPECT_LE(hot_loop().instructions, (2 + std::countr_zero<unsigned>(lanes)) * lanes + 1);
}

TEST_F(Allocation, IdleValuesAreSpilledOutsideTheLoop) {
  std::vector<Reg> idle(machine().vector_registers), busy(machine().vector_registers - 1);
  for (Reg& value : idle) value = b.broadcast(f32, {b.argument(0)});
  b.loop(b.argument(1), [&] {
    for (Reg& value : busy) value = b.broadcast(f32, {b.argument(2)});
    for (Reg value : busy) b.store(f32, {b.argument(2)}, b.op(Op::add, f32, value, value), lanes);
  });
  for (Reg value : idle) b.store(f32, {b.argument(0)}, value, lanes);
  EXPECT_EQ(hot_loop().spills, 0);
}

TEST_F(Allocation, ConstantsMakeWayForAccumulators) {
  std::vector<Reg> sums(machine().vector_registers - (has_memory_operands ? 2 : 3));
  for (Reg& sum : sums) sum = b.variable(number(0));
  b.loop(b.argument(1), [&] {
    const Reg x = b.broadcast(f32, {b.argument(0)});
    for (float factor = 1; Reg sum : sums) {
      b.update(sum, Op::fma, b.op(Op::sub, f32, number(factor), x), number(-factor), sum);
      ++factor;
    }
  });
  for (Reg sum : sums) b.store(f32, {b.argument(0)}, sum, lanes);
  const Kernel::HotLoop loop = hot_loop();
  EXPECT_EQ(loop.spills, 0);
  EXPECT_EQ(loop.moves, 0);
}

}  // namespace
}  // namespace kiln::cpu::vir
