// Batches of small products in libxsmm: one generated kernel, called for each.
#include <libxsmm.h>

#include <stdexcept>

#include "bench.hpp"

namespace bench {

Runner prepare_libxsmm(const Problem& problem) {
  const Operands& first = problem.copies[0];
  const int64_t batch = first.at("x").shape[0];
  const auto m = static_cast<libxsmm_blasint>(first.at("x").shape[1]);
  const auto k = static_cast<libxsmm_blasint>(first.at("x").shape[2]);
  const auto n = static_cast<libxsmm_blasint>(first.at("y").shape[2]);
  // libxsmm is column-major, so it computes y' = w' x'.
  const float alpha = 1, beta = 0;
  const int prefetch = LIBXSMM_GEMM_PREFETCH_NONE;
  const auto kernel = libxsmm_smmdispatch(n, m, k, &n, &k, &n, &alpha, &beta, nullptr, &prefetch);
  if (!kernel) throw std::runtime_error("libxsmm has no kernel for this CPU");
  Runner runner;
  for (const Operands& copy : problem.copies)
    runner.calls.emplace_back(
        [=, threads = problem.threads, x = copy.at("x").data, w = copy.at("w").data, y = copy.at("y").data] {
          const auto multiply = [&](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i) kernel(w + i * k * n, x + i * m * k, y + i * m * n);
          };
          if (threads == 1) return multiply(0, batch);
#pragma omp parallel for num_threads(threads)
          for (int thread = 0; thread < threads; ++thread)
            multiply(batch * thread / threads, batch * (thread + 1) / threads);
        });
  return runner;
}

}  // namespace bench
