// What only the x86 emitter has.
#if defined(__x86_64__)

#include <numeric>

#include "cpu/vir/code_pages.hpp"
#include "cpu/x86/target.hpp"
#include "support.hpp"

namespace kiln::cpu::vir {
namespace {

/// Adds up more vectors and more scalars than there are registers, through a frame of several pages.
Function crowded_sum(int count) {
  Builder b;
  const Reg far = b.local_memory(20000);
  std::vector<Reg> vectors, pointers;
  for (int i = 0; i < count; ++i) {
    pointers.push_back(b.variable(b.offset(b.argument(0), int64_t{4} * i)));
    vectors.push_back(b.variable(b.broadcast(s32, {pointers.back()})));
  }
  b.store(s32, {far}, b.constant(s32, 0), 1);
  for (int i = 0; i < count; ++i) {
    const Reg both = b.op(Op::add, s32, vectors[i], b.broadcast(s32, {pointers[i]}));
    b.store(s32, {far}, b.op(Op::add, s32, both, b.broadcast(s32, {far})), 1);
  }
  b.store(s32, {b.argument(1)}, b.broadcast(s32, {far}), 1);
  return std::move(b).finish();
}

TEST(CallingConventions, WindowsKeepsItsRegisters) {
  std::optional<x86::Features> features = x86::features_of(machine().isa);
  if (!features) GTEST_SKIP() << machine().note;
  features->windows = true;
  std::array<int32_t, 40> numbers;
  std::iota(numbers.begin(), numbers.end(), 1);
  const CodePages pages(x86::compile(crowded_sum(numbers.size()), *features).bytes);
  const auto kernel = reinterpret_cast<__attribute__((ms_abi)) void (*)(const int64_t*)>(pages.code());

  int32_t sum = 0;
  const std::array arguments = {word(numbers.data()), word(&sum)};
  // The compiler trusts the callee with these registers, so they hold the values throughout the call.
  register int64_t rsi asm("rsi") = 1, rdi asm("rdi") = 2, rbx asm("rbx") = 3, r15 asm("r15") = 4;
  register double xmm6 asm("xmm6") = 5, xmm7 asm("xmm7") = 6, xmm10 asm("xmm10") = 7, xmm15 asm("xmm15") = 8;
  asm volatile("" : "+r"(rsi), "+r"(rdi), "+r"(rbx), "+r"(r15), "+x"(xmm6), "+x"(xmm7), "+x"(xmm10), "+x"(xmm15));
  kernel(arguments.data());
  asm volatile("" : "+r"(rsi), "+r"(rdi), "+r"(rbx), "+r"(r15), "+x"(xmm6), "+x"(xmm7), "+x"(xmm10), "+x"(xmm15));
  const std::array<int64_t, 4> scalars = {rsi, rdi, rbx, r15};
  const std::array<double, 4> vectors = {xmm6, xmm7, xmm10, xmm15};

  EXPECT_EQ(sum, 40 * 41);
  EXPECT_EQ(scalars, (std::array<int64_t, 4>{1, 2, 3, 4}));
  EXPECT_EQ(vectors, (std::array<double, 4>{5, 6, 7, 8}));
}

}  // namespace
}  // namespace kiln::cpu::vir

#endif
