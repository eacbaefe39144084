// The machine's limits, in the widest vectors that the compiler finds here.
#ifdef __AVX__
#include <immintrin.h>
#endif
#include <omp.h>

#include <algorithm>
#include <cstring>

#include "bench.hpp"

namespace bench {
namespace {

using Vector = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
constexpr size_t lanes = sizeof(Vector) / sizeof(float);

/// The shortest of several trials in which every thread calls `work(thread)`: a limit is the best that can be had.
double best_seconds(int threads, auto work) {
  double best = 1e9;
  for (int trial = 0; trial < 7; ++trial)
    best = std::min(best, seconds_of([&] {
#pragma omp parallel num_threads(threads)
                      work(omp_get_thread_num());
                    }));
  return best;
}

void keep(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

template <int streams>
void read(const Vector* data, size_t count) {
  constexpr int chains = 8, run = chains / streams;
  const size_t length = count / streams;
  Vector sums[chains] = {};
  for (size_t i = 0; i < length; i += run)
#pragma GCC unroll 8
    for (int chain = 0; chain < chains; ++chain) sums[chain] += data[chain / run * length + i + chain % run];
  Vector total = sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
  keep(&total);
}

/// From the first half to the second. Adding 1 keeps the compiler from calling memcpy.
void copy_through_cache(Vector* data, size_t count) {
#pragma GCC unroll 4
  for (size_t i = 0; i < count / 2; ++i) data[count / 2 + i] = data[i] + 1;
}

void copy_past_cache(Vector* data, size_t count) {
#ifdef __AVX__
  auto* from = reinterpret_cast<float*>(data);
  const size_t half = count / 2 * lanes;
#pragma GCC unroll 4
  for (size_t i = 0; i < half; i += 8) _mm256_stream_ps(from + half + i, _mm256_load_ps(from + i));
  _mm_sfence();
#else
  std::memcpy(data + count / 2, data, count / 2 * sizeof(Vector));
#endif
}

/// Operations a second, where `multiply_add(sum, factor)` takes that many terms into each lane.
double peak(int threads, int terms, auto multiply_add) {
  constexpr int chains = 14, steps = 500'000;
  const double seconds = best_seconds(threads, [&](int) {
    volatile float unknown = 0.5f;
    const Vector factor = Vector{} + unknown;
    Vector sums[chains], total = {};
#pragma GCC unroll 14
    for (Vector& sum : sums) sum = factor * unknown;
    for (int step = 0; step < steps; ++step)
#pragma GCC unroll 14
      for (Vector& sum : sums) multiply_add(sum, factor);
#pragma GCC unroll 14
    for (const Vector& sum : sums) total += sum;
    keep(&total);
  });
  return 2.0 * terms * chains * steps * lanes * threads / seconds;
}

}  // namespace

double peak_flops(int threads) {
  return peak(threads, 1, [](Vector& sum, Vector factor) { sum = sum * factor + factor; });
}

std::map<std::string, double> peak_dots([[maybe_unused]] int threads) {
  std::map<std::string, double> peaks;
#if defined(__AVX512VNNI__)
  peaks["bytes"] = peak(threads, 4, [](Vector& sum, Vector x) { asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x)); });
#elif defined(__AVXVNNI__)
  peaks["bytes"] = peak(threads, 4, [](Vector& sum, Vector x) {
    asm("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x));
  });
#elif defined(__AVX2__)
  peaks["bytes"] = peak(threads, 2, [](Vector& sum, Vector x) {
    Vector products;
    asm("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(x));
  });
#endif
#ifdef __AVX512BF16__
  peaks["bf16"] = peak(threads, 2, [](Vector& sum, Vector x) { asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x)); });
#endif
  return peaks;
}

double bandwidth(size_t bytes, bool copy, int threads) {
  const size_t count = bytes / threads / sizeof(Vector) / 16 * 16, share = count * sizeof(Vector);
  const size_t passes = std::max<size_t>(1, (size_t{64} << 20) / share);
  const auto memory = allocate(share * threads);
  std::memset(memory.get(), 0, share * threads);
  const auto rate = [&](auto pass) {
    return static_cast<double>(share * threads * passes) / best_seconds(threads, [&](int thread) {
             for (size_t i = 0; i < passes; ++i) {
               pass(reinterpret_cast<Vector*>(memory.get()) + thread * count, count);
               keep(memory.get());
             }
           });
  };
  // Which way is faster depends on the CPU and the level.
  if (!copy) return std::max(rate(read<1>), rate(read<4>));
  return std::max(rate(copy_through_cache), rate(copy_past_cache));
}

}  // namespace bench
