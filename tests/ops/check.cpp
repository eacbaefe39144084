#include "check.hpp"

#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <kiln/advanced.hpp>

#include "device.hpp"

namespace kiln::test {
namespace {

std::string notes;

void print_notes_and_die(int signal) {
  std::ignore = write(STDERR_FILENO, notes.data(), notes.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

/// Unlike to_string, it prints -1 as it is.
std::string listed(const Dims& dims) { return testing::PrintToString(std::vector<int64_t>(dims.begin(), dims.end())); }

void note_view(const std::string& name, const View& view) {
  note(name + ": " + std::string(name_of(view.dtype)) + " " + listed(view.shape) + ", strides " + listed(view.strides));
}

/// Claims many threads, and runs the tasks on one, from the last to the first.
class Backwards : public Executor {
 public:
  explicit Backwards(int threads) : threads_(threads) {}
  int concurrency() const override { return threads_; }
  void run(int count, Task task) override {
    while (count > 0) task(--count);
  }

 private:
  int threads_;
};

Dims declared_shape(Random& random, Dims shape, Role role) {
  for (int axis = 0; axis < shape.size(); ++axis)
    if (role == Role::dynamic_shape || (role == Role::batched && axis == 0) || (role == Role::any && random.one_in(2)))
      shape[axis] = dynamic;
  return shape;
}

}  // namespace

Function::Function(std::function<Value(const Values&)> build, Array answer)
    : build([build = std::move(build)](const Values& x) { return Values{build(x)}; }),
      compute([answer = std::move(answer)](const Arrays&) { return Arrays{answer}; }) {}

Subject::Subject(Random& random, const Arrays& inputs, Function function, Options options)
    : random_(random), function_(std::move(function)), options_(std::move(options)) {
  Graph graph;
  Values values;
  options_.roles.resize(inputs.size(), Role::any);
  const bool is_static = random.one_in(2);
  for (size_t i = 0; i < inputs.size(); ++i) {
    Role& role = options_.roles[i];
    if (role == Role::weights) role = random.one_in(3) ? Role::fixed : Role::constant;
    if (role == Role::any && random.one_in(i == 0 ? 20 : 2)) role = Role::constant;
    if (role == Role::any && is_static) role = Role::fixed;
    const std::string name = "x" + std::to_string(i);
    if (role == Role::constant) {
      const Buffer buffer = Buffer::input(random, inputs[i]);
      note_view("constant " + name, buffer.view());
      values.push_back(graph.constant(buffer.view()));
    } else {
      values.push_back(graph.input(name, inputs[i].dtype, declared_shape(random, inputs[i].shape, role)));
      note(name + " is declared as " + to_string(values.back().shape()));
    }
  }
  for (const Value& output : function_.build(values)) graph.output(output);
  if (tested_device() != Device::cpu() && options_.compile.strategy.empty())
    note("strategy: " + (options_.compile.strategy = random_strategy(random)));
  program_ = random.one_in(2) ? compile(graph, tested_device(), options_.compile)
                              : compile(std::move(graph), tested_device(), options_.compile);
}

Arrays Subject::run(const Arrays& inputs) {
  std::vector<Buffer> buffers, outputs;
  std::vector<Mirror> input_mirrors, output_mirrors;
  std::vector<View> input_views, output_views;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (options_.roles[i] == Role::constant) continue;
    buffers.push_back(Buffer::input(random_, inputs[i],
                                    options_.is_dense ? row_major_strides(inputs[i].shape)
                                    : i == 0          ? options_.first_strides
                                                      : Dims{}));
    input_views.push_back(input_mirrors.emplace_back(buffers.back()).view());
    note_view("x" + std::to_string(i), input_views.back());
  }
  for (const Dims& shape : program_->output_shapes(input_views)) {
    const Port& port = program_->outputs()[outputs.size()];
    EXPECT_TRUE(std::ranges::equal(port.shape, shape, [](int64_t a, int64_t b) { return a == dynamic || a == b; }))
        << "declared " << to_string(port.shape) << ", but planned " << to_string(shape);
    output_views.push_back(
        output_mirrors
            .emplace_back(options_.is_dense ? outputs.emplace_back(random_, port.dtype, shape, row_major_strides(shape))
                                            : outputs.emplace_back(random_, port.dtype, shape))
            .view());
    note_view("output", output_views.back());
  }
  Backwards backwards(random_.pick({1, 3, 64}));
  const bool is_backwards = random_.one_in(2);
  if (is_backwards) note("planned for threads", {backwards.concurrency()});
  if (tested_device() != Device::cpu())
    for (const StepInfo& step : program_->explain(input_views))
      note(step.nest + ": " + step.problem + "; " + step.plan);
  program_->run(input_views, output_views, {is_backwards ? &backwards : nullptr});
  for (const Mirror& mirror : output_mirrors) mirror.fetch();
  Arrays results;
  for (const Buffer& output : outputs) {
    EXPECT_TRUE(output.is_written_exactly()) << "output " << results.size() << " has poison left, or a gap written";
    results.push_back(output.read());
  }
  return results;
}

void Subject::check(const Arrays& inputs, const Bound& bound) {
  const Arrays actual = run(inputs), expected = function_.compute(inputs);
  Arrays terms(expected.size(), 0.0);
  if (bound.of_terms > 0) {
    Arrays magnitudes = inputs;
    for (Array& input : magnitudes)
      for (double& value : input.values) value = std::abs(value);
    terms = function_.compute(magnitudes);
  }
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    SCOPED_TRACE("output " + std::to_string(i));
    expect_close(actual[i], expected[i], bound, terms[i], bound.of_input > 0 ? inputs[0] : 0.0);
  }
}

std::vector<StepInfo> Subject::steps(const Arrays& inputs) {
  std::vector<View> views;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (options_.roles[i] == Role::constant) continue;
    views.push_back(view(nullptr, inputs[i].dtype, inputs[i].shape));
    views.back().device = tested_device();
    if (options_.compile.keep_channels_last) views.back().strides = channels_last_strides(inputs[i].shape);
  }
  const std::vector<StepInfo> steps = program_->explain(views);
  for (const StepInfo& step : steps) note(step.nest + ": " + step.operators + "; " + step.problem + "; " + step.plan);
  return steps;
}

void check(Random& random, const Arrays& inputs, const Function& function, const Bound& bound, const Options& options) {
  if (testing::Test::HasFailure()) return;
  const size_t earlier_notes = notes.size();
  Subject(random, inputs, function, options).check(inputs, bound);
  if (!testing::Test::HasFailure()) notes.replace(earlier_notes, std::string::npos, "a check passed\n");
}

void expect_close(const Array& actual, const Array& expected, const Bound& bound, const Array& terms,
                  const Array& input) {
  ASSERT_EQ(name_of(actual.dtype), name_of(expected.dtype));
  ASSERT_EQ(listed(actual.shape), listed(expected.shape));
  const DType type = expected.dtype;
  const auto allowance = [&](const Dims& index) {
    const double want = expected[index];
    if (!is_float(type) || !std::isfinite(want)) return 0.0;
    double sum = bound.ulps * (type == f64 ? 0x1p-23 * std::max(std::abs(want), 0x1p-1022) : ulp(f32, want)) +
                 bound.relative * std::abs(want) + bound.absolute + bound.of_terms * terms[index] +
                 bound.of_input * std::abs(input[index]);
    if (size_of(type) == 2 && tested_device().kind == Device::Kind::cuda)
      sum += bound.narrow_weights * ulp(type, 1) / 2 * (bound.of_terms > 0 ? terms[index] : 1);
    return type == f64 ? sum * 1e-7 : sum + (size_of(type) == 2 && sum > 0 ? ulp(type, want) : 0);
  };
  int wrong = 0;
  double error_squares = 0, squares = 0;
  for_each_index(expected.shape, [&](const Dims& index) {
    const double got = actual[index], want = expected[index];
    if (std::isfinite(want)) error_squares += (got - want) * (got - want), squares += want * want;
    if (got == round_to(type, want) || (std::isnan(got) && std::isnan(want)) ||
        std::abs(got - want) <= allowance(index))
      return;
    if (++wrong <= 3)
      ADD_FAILURE() << "element " << listed(index) << " is " << got << ", not " << want << " +- " << allowance(index);
  });
  EXPECT_EQ(wrong, 0) << "of " << expected.values.size() << " elements";
  if (bound.l2 > 0) {
    EXPECT_LE(std::sqrt(error_squares), bound.l2 * std::sqrt(squares));
  }
}

void for_each_seed(int count, const std::function<void(Random&)>& trial) {
  for (int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) std::signal(signal, print_notes_and_die);
  const char* effort = std::getenv("KILN_TEST_EFFORT");
  for (int seed = 0; seed < count * (effort ? std::stod(effort) : 1) && !testing::Test::HasFailure(); ++seed) {
    notes = "seed " + std::to_string(seed) + "\n";
    Random random(seed);
    try {
      trial(random);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "exception: " << error.what();
    }
    if (testing::Test::HasFailure()) ADD_FAILURE() << notes;
  }
}

void note(const std::string& text) { notes += text + "\n"; }
void note(const std::string& name, const Dims& dims) { note(name + " " + listed(dims)); }

}  // namespace kiln::test
