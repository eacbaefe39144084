// Runs a function through Kiln and through the reference, and compares.
#pragma once

#include <gtest/gtest.h>

#include "buffer.hpp"
#include "reference.hpp"

namespace kiln::test {

using Values = std::vector<Value>;

/// A generic lambda from a list of inputs to one output or a list of them, in both of its forms.
struct Function {
  template <class Lambda>
  Function(Lambda lambda)
      : build([=](const Values& x) { return Values{lambda(x)}; }),
        compute([=](const Arrays& x) { return Arrays{lambda(x)}; }) {}
  /// For what the reference can't spell, or a known answer.
  Function(std::function<Value(const Values&)> build, Array answer);

  std::function<Values(const Values&)> build;
  std::function<Arrays(const Arrays&)> compute;
};

/// An element may be off by the sum of these; by default it is the reference, correctly rounded. They are stated for
/// f32. In f64 they are ten million times smaller, and 16-bit floats add one ulp of their own.
struct Bound {
  double ulps = 0;
  double relative = 0;
  double absolute = 0;
  /// Times the function of the inputs' magnitudes: for a sum, the sum of its terms' magnitudes.
  double of_terms = 0;
  /// Times the first input's magnitude.
  double of_input = 0;
  /// If set, it bounds the relative L2 error of a whole output too.
  double l2 = 0;
  /// On CUDA, times a 16-bit type's rounding error, and any terms: tensor cores take attention's weights, and
  /// dequantized ones, in that type.
  double narrow_weights = 0;
};
inline constexpr Bound sum_bound = {.of_terms = 4e-6};
inline constexpr Bound winograd_bound = {.of_terms = 2e-5, .l2 = 2e-6};
inline constexpr Bound softmax_bound = {.relative = 2e-6, .absolute = 1e-7};
inline constexpr Bound norm_bound = {.relative = 1e-5, .absolute = 1e-5};
inline constexpr Bound attention_bound = {.absolute = 2e-6, .narrow_weights = 1};
/// For several operators in a row, on values near 1.
inline constexpr Bound chain_bound = {.relative = 5e-5, .absolute = 5e-5};

/// How an input enters the graph.
enum class Role {
  any,      ///< One of the others, at random.
  weights,  ///< As `fixed` or `constant`, at random.
  constant,
  fixed,          ///< An input of static shape.
  batched,        ///< An input whose first size is dynamic.
  dynamic_shape,  ///< An input whose sizes are all dynamic.
};

struct Options {
  std::vector<Role> roles = {};  ///< `any`, where left out.
  CompileOptions compile = {};
  Dims first_strides = {};  ///< Of the first input; random if left out.
  bool is_dense = false;    ///< Whether all tensors are row-major.
};

/// A compiled function.
class Subject {
 public:
  Subject(Random& random, const Arrays& inputs, Function function, Options options = {});

  /// Runs on guarded buffers of random strides, planned for a random number of threads. The list includes the
  /// constants, whose values must not change.
  Arrays run(const Arrays& inputs);
  void check(const Arrays& inputs, const Bound& bound = {});
  /// For dense tensors, which are channels-last if the program keeps that.
  std::vector<StepInfo> steps(const Arrays& inputs);

 private:
  Random& random_;
  Function function_;
  Options options_;
  std::optional<Program> program_;
};

/// Compiles, runs once and compares.
void check(Random& random, const Arrays& inputs, const Function& function, const Bound& bound = {},
           const Options& options = {});
/// The terms may be left out unless the bound needs them.
void expect_close(const Array& actual, const Array& expected, const Bound& bound = {}, const Array& terms = 0.0,
                  const Array& input = 0.0);

/// Calls `trial` with seeds from 0 on, and stops at the first that fails. KILN_TEST_EFFORT multiplies the count.
void for_each_seed(int count, const std::function<void(Random&)>& trial);
/// Adds to what is printed if this trial fails or crashes.
void note(const std::string& text);
void note(const std::string& name, const Dims& dims);

}  // namespace kiln::test
