// The BLAS calls. Their sizes vary from call to call, so they share a few programs of dynamic shape.
#include <oneapi/dnnl/dnnl_threadpool.h>

#include <array>
#include <atomic>
#include <cctype>
#include <kiln/quantization.hpp>

#include "formulas.hpp"
#include "memory.hpp"
#include "settings.hpp"
#include "verbose.hpp"

using namespace kiln;
using namespace kiln::dnnl;

namespace {

struct Matrix {
  const void* data;
  DType type;
  int64_t pitch;
  char transposition = 'N';
  int32_t zero = 0;

  View view(int64_t rows, int64_t columns) const {
    const int letter = std::toupper(static_cast<unsigned char>(transposition));
    require(letter == 'N' || letter == 'T', "a transposition is neither N nor T");
    require(rows >= 0 && columns >= 0 && pitch >= std::max<int64_t>(letter == 'N' ? columns : rows, 1),
            "a matrix of {} by {} has the leading dimension {}", rows, columns, pitch);
    return {const_cast<char*>(&at(static_cast<const char*>(data))),
            type,
            {rows, columns},
            letter == 'N' ? Dims{pitch, 1} : Dims{1, pitch}};
  }
};

/// C = alpha (A - its zero) (B - its zero) + beta C + offsets.
struct Product {
  int64_t rows, columns, depth;
  float alpha, beta;
  Matrix a, b, c;
  char offsets_kind = 'F';
  const int32_t* offsets = nullptr;
};

/// Inputs: A, B, alpha, beta, the two zeros, the offsets and, if it is read, C.
Program compiled(const Product& product) {
  Graph graph;
  const Dims matrix = {dynamic, dynamic};
  const Value a = graph.input("A", product.a.type, matrix), b = graph.input("B", product.b.type, matrix);
  const Value alpha = graph.input("alpha", f32, {}), beta = graph.input("beta", f32, {});
  const Value a_zero = graph.input("ao", s32, {}), b_zero = graph.input("bo", s32, {}),
              offsets = graph.input("co", s32, matrix);
  const bool is_exact = product.c.type == s32;
  Value c = is_exact ? matmul_integer(a, b, product.a.zero ? a_zero : Value(), product.b.zero ? b_zero : Value())
                     : matmul(widened(a), widened(b));
  const DType wide = is_exact && (product.alpha != 1 || !is_one_of(product.beta, 0.0F, 1.0F)) ? f64 : c.dtype();
  c = product.alpha == 1 ? cast(c, wide) : cast(c, wide) * cast(alpha, wide);
  if (product.beta != 0) c = c + cast(graph.input("C", product.c.type, matrix), wide) * cast(beta, wide);
  graph.output(converted(is_exact ? c + cast(offsets, wide) : c, product.c.type));
  return compile(std::move(graph));
}

const Program& program_for(const Product& product) {
  // Never destroyed, since other threads may run while the process exits.
  static std::array<std::atomic<const Program*>, 128> programs;
  const int types = product.a.type == f32 ? 0 : product.a.type == bf16 ? 1 : product.a.type == u8 ? 2 : 3;
  const int beta = product.beta == 0 ? 0 : product.beta == 1 ? 1 : 2;
  auto& slot =
      programs[types | beta << 2 | (product.alpha == 1) << 4 | (product.a.zero == 0) << 5 | (product.b.zero == 0) << 6];
  if (const Program* program = slot) return *program;
  apply_isa_limit();
  const Program *none = nullptr, *made = new Program(compiled(product));
  if (!slot.compare_exchange_strong(none, made)) delete made;
  return *slot;
}

dnnl_status_t multiply(const Product& product, void* threadpool) {
  const auto work = [&] {
    const Stopwatch watch(Verbose::execute);
    const auto& [rows, columns, depth, alpha, beta, a, b, c, offsets_kind, offsets] = product;
    const int kind = std::toupper(static_cast<unsigned char>(offsets_kind));
    require(is_one_of(kind, 'F', 'C', 'R') && (offsets || c.type != s32), "the offsets are missing, or not F, C or R");
    // With alpha = 0, A and B are not read.
    const int64_t terms = alpha == 0 ? std::min<int64_t>(depth, 0) : depth;
    const View views[] = {a.view(rows, terms),
                          b.view(terms, columns),
                          view(&alpha, {}),
                          view(&beta, {}),
                          view(&a.zero, {}),
                          view(&b.zero, {}),
                          view(offsets ? offsets : &c.zero, {kind == 'C' ? rows : 1, kind == 'R' ? columns : 1}),
                          c.view(rows, columns)};
    Threadpool threads(threadpool);
    program_for(product).run({views, beta == 0 ? 7U : 8U}, {views + 7, 1}, {.executor = threads.executor()});
    if (watch) log_product(views[0], views[1], views[7], watch.milliseconds());
  };
  return guarded(work, "gemm_api");
}

}  // namespace

dnnl_status_t dnnl_threadpool_interop_sgemm(char transa, char transb, dnnl_dim_t M, dnnl_dim_t N, dnnl_dim_t K,
                                            float alpha, const float* A, dnnl_dim_t lda, const float* B, dnnl_dim_t ldb,
                                            float beta, float* C, dnnl_dim_t ldc, void* threadpool) {
  return multiply({M, N, K, alpha, beta, {A, f32, lda, transa}, {B, f32, ldb, transb}, {C, f32, ldc}}, threadpool);
}

dnnl_status_t dnnl_sgemm(char transa, char transb, dnnl_dim_t M, dnnl_dim_t N, dnnl_dim_t K, float alpha,
                         const float* A, dnnl_dim_t lda, const float* B, dnnl_dim_t ldb, float beta, float* C,
                         dnnl_dim_t ldc) {
  return dnnl_threadpool_interop_sgemm(transa, transb, M, N, K, alpha, A, lda, B, ldb, beta, C, ldc, nullptr);
}

// oneDNN exports this without declaring it.
extern "C" DNNL_API dnnl_status_t dnnl_gemm_bf16bf16f32(char transa, char transb, dnnl_dim_t M, dnnl_dim_t N,
                                                        dnnl_dim_t K, float alpha, const void* A, dnnl_dim_t lda,
                                                        const void* B, dnnl_dim_t ldb, float beta, float* C,
                                                        dnnl_dim_t ldc) {
  return multiply({M, N, K, alpha, beta, {A, bf16, lda, transa}, {B, bf16, ldb, transb}, {C, f32, ldc}}, nullptr);
}

#define KILN_INTEGER_PARAMETERS(Byte)                                                                              \
  char transa, char transb, char offsetc, dnnl_dim_t M, dnnl_dim_t N, dnnl_dim_t K, float alpha, const Byte *A,    \
      dnnl_dim_t lda, Byte ao, const int8_t *B, dnnl_dim_t ldb, int8_t bo, float beta, int32_t *C, dnnl_dim_t ldc, \
      const int32_t *co
#define KILN_INTEGER_PRODUCT(type, Byte)                                                                               \
  dnnl_status_t dnnl_threadpool_interop_gemm_##type##s8s32(KILN_INTEGER_PARAMETERS(Byte), void* threadpool) {          \
    return multiply(                                                                                                   \
        {M, N, K, alpha, beta, {A, type, lda, transa, ao}, {B, s8, ldb, transb, bo}, {C, s32, ldc}, offsetc, co},      \
        threadpool);                                                                                                   \
  }                                                                                                                    \
  dnnl_status_t dnnl_gemm_##type##s8s32(KILN_INTEGER_PARAMETERS(Byte)) {                                               \
    return dnnl_threadpool_interop_gemm_##type##s8s32(transa, transb, offsetc, M, N, K, alpha, A, lda, ao, B, ldb, bo, \
                                                      beta, C, ldc, co, nullptr);                                      \
  }

KILN_INTEGER_PRODUCT(u8, uint8_t)
KILN_INTEGER_PRODUCT(s8, int8_t)
