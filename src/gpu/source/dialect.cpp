#include "gpu/source/dialect.hpp"

namespace kiln::gpu {
namespace {

constexpr std::string_view opencl = R"(#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#define KERNEL(threads, blocks) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local __attribute__((aligned(16)))
#define THREAD ((int)get_local_id(0))
#define BLOCK ((Index)get_group_id(0))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)
#define BEGIN()
#define TRAP()
#define make_uint2 (uint2)
#define make_uint4 (uint4)
FUNCTION float from_f16(uint bits) { const ushort x = bits; return vload_half(0, (const half*)&x); }
FUNCTION uint to_f16(float x) { ushort bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }
FUNCTION uint to_bf16(float x) { return x != x ? 0x7fc0 : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16; }
FUNCTION uint to_f16_pair(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
FUNCTION uint to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
FUNCTION float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
FUNCTION float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
FUNCTION float quick_divide(float a, float b) { return a / b; }
FUNCTION float quick_reciprocal(float x) { return 1 / x; }
FUNCTION float quick_exp(float x) { return exp(x); }
)";

constexpr std::string_view cuda = R"(typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define FUNCTION __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__ __align__(16)
#define THREAD ((int)threadIdx.x)
#define BLOCK ((Index)blockIdx.x)
#define SYNC() __syncthreads()
#define TRAP() __trap()
#define mul_hi __umulhi
#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double __longlong_as_double
#define as_ulong (ulong)__double_as_longlong
#if __CUDA_ARCH__ >= 900
// A kernel may start before the one ahead of it has ended.
#define BEGIN() asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory")
#else
#define BEGIN()
#endif
FUNCTION float from_f16(uint bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((ushort)bits)); return x; }
FUNCTION uint to_f16(float x) { ushort bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#if __CUDA_ARCH__ >= 800
#define BINARY(Result, constraint, name, instruction) \
  FUNCTION Result name(float a, float b) { \
    Result x; asm(instruction " %0, %2, %1;" : constraint(x) : "f"(a), "f"(b)); return x; }
BINARY(uint, "=r", to_f16_pair, "cvt.rn.f16x2.f32")
BINARY(uint, "=r", to_bf16_pair, "cvt.rn.bf16x2.f32")
BINARY(float, "=f", min_or_nan, "min.NaN.f32")
BINARY(float, "=f", max_or_nan, "max.NaN.f32")
FUNCTION uint to_bf16(float x) { return to_bf16_pair(x, 0.0f); }
#else
FUNCTION uint to_bf16(float x) { return x != x ? 0x7fc0 : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16; }
FUNCTION uint to_f16_pair(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
FUNCTION uint to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
FUNCTION float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
FUNCTION float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
#endif
FUNCTION float quick_divide(float a, float b) {
  float x; asm("div.full.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
FUNCTION float quick_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
FUNCTION float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
FUNCTION float quick_exp(float x) { return power_of_two(x * 1.44269504f); }
)";

}  // namespace

std::string_view prelude(const Capabilities& device) { return device.is_cuda() ? cuda : opencl; }

}  // namespace kiln::gpu
