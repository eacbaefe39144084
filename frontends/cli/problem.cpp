#include "problem.hpp"

#include <algorithm>
#include <kiln/kiln.hpp>
#include <kiln/recurrent.hpp>
#include <numeric>

#include "descriptor.hpp"
#include "tensors.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

Dims joined(Dims front, const Dims& back) {
  for (const int64_t size : back) front.push_back(size);
  return front;
}

Dims axes_from(int first, int end) {
  Dims axes = Dims::filled(end - first, 0);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

std::string_view without_prefix(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

DType type_named(std::string_view name) {
  std::string letters(name);
  std::erase(letters, '_');
  for (int type = 0; type < dtype_count; ++type)
    if (name_of(static_cast<DType>(type)) == letters) return static_cast<DType>(type);
  fail("{:?} is not a type that Kiln has", name);
}

/// A tag such as acdb, axb or nhwc. Kiln has no blocked layouts: those, and `any`, give its own choice.
Dims strides_for(const Dims& shape, std::string tag, bool prefers_channels_last) {
  const int rank = shape.size();
  const std::map<std::string, std::string> aliases = {{"nchw", "abx"}, {"ncw", "abx"}, {"ncdhw", "abx"},
                                                      {"nhwc", "axb"}, {"nwc", "axb"}, {"ndhwc", "axb"}};
  if (aliases.contains(tag)) tag = aliases.at(tag);
  if (tag.find_first_of("0123456789") != std::string::npos || (tag == "any" && prefers_channels_last)) tag = "axb";
  Dims order;
  for (const char letter : tag.substr(0, max_rank))
    for (int axis = 0; axis < rank; ++axis)
      if (letter == 'x' ? axis >= 2 : letter == 'a' + axis) order.push_back(axis);
  if (!std::ranges::is_permutation(order, axes_from(0, rank))) return row_major_strides(shape);
  Dims stored, strides = shape;
  for (const int64_t axis : order) stored.push_back(shape[axis]);
  for (int place = 0; place < rank; ++place) strides[order[place]] = row_major_strides(stored)[place];
  return strides;
}

Value activated(std::string_view name, const Value& x, double alpha, double beta) {
  name = without_prefix(name.substr(0, std::min(name.find("_use_dst"), name.find("_dst"))), "eltwise_");
  if (name == "relu") return alpha == 0 ? relu(x) : leaky_relu(x, alpha);
  if (name == "elu") return elu(x, alpha);
  if (name == "linear") return x * alpha + beta;
  if (name == "clip" || name == "clip_v2") return clip(x, alpha, beta);
  if (name == "pow") return pow(x, beta) * alpha;
  if (name == "swish") return x * sigmoid(x * alpha);
  if (name == "soft_relu") return softplus(x * alpha) / alpha;
  if (name == "hardsigmoid") return hard_sigmoid(x, alpha, beta);
  if (name == "hardswish") return x * hard_sigmoid(x, alpha, beta);
  return elementwise(name == "logistic" ? "sigmoid" : name == "gelu_erf" ? "gelu" : name, {x});
}

/// No value if the name is not that of a binary operation.
Value combined(std::string_view name, const Value& a, const std::function<Value()>& b) {
  const std::map<std::string_view, std::string_view> names = {
      {"add", "add"},     {"sub", "sub"},          {"mul", "mul"},         {"div", "div"},       {"max", "maximum"},
      {"min", "minimum"}, {"ge", "greater_equal"}, {"gt", "greater"},      {"le", "less_equal"}, {"lt", "less"},
      {"eq", "equal"},    {"ne", "not_equal"},     {"prelu", "leaky_relu"}};
  const auto found = names.find(without_prefix(name, "binary_"));
  return found == names.end() ? Value() : cast(elementwise(found->second, {a, cast(b(), a.dtype())}), a.dtype());
}

/// Turns the window's negative padding into a slice of x.
Value crop(Value x, Window& window) {
  for (int axis = 0; axis < window.strides.size(); ++axis) {
    int64_t& before = window.pad_before[axis];
    int64_t& after = window.pad_after[axis];
    if (before >= 0 && after >= 0) continue;
    x = slice(x, {axis + 2}, {std::max<int64_t>(-before, 0)}, {after < 0 ? after : INT64_MAX});
    before = std::max<int64_t>(before, 0);
    after = std::max<int64_t>(after, 0);
  }
  return x;
}

class Workload {
 public:
  Workload(const Problem& problem, const BenchCommand& command)
      : problem_(problem),
        command_(command),
        text_(without_name(problem.descriptor)),
        driver_(driver_of(problem, command)),
        direction_(option("dir", option("prop", "fwd"))),
        algorithm_(option("alg")) {
    Value y = forward();
    const Dims shape = y.shape();
    const std::string post_ops = option("attr-post-ops");
    for (const std::string_view post_op : split(post_ops, "+"))
      if (!post_op.empty()) y = post_processed(y, split(post_op, ":"));
    if (!is_backward()) {
      output(y, type(2), tag("dtag"));
    } else {
      // The bias's gradient comes with the weights'.
      const bool of_data = direction_.starts_with("bwd_d"), of_weights = direction_.find('w', 2) != std::string::npos;
      std::vector<Value> wanted(of_data, sources_[0]);
      if (of_weights) wanted.insert(wanted.end(), weights_.begin(), weights_.end());
      const Value dy = cast(input(shape, type(2), tag("dtag")), y.dtype());
      for (const Value& gradient : grad({y}, wanted, {dy}))
        output(gradient, type(0), outputs_.empty() && of_data ? tag("stag") : "abx");
    }
    result_ = {inputs_[0].shape(), shape};
  }

  Measurement run() {
    CompileOptions options = command_.target.options;
    options.direct_arithmetic |= algorithm_ == "direct";
    const Program program = compile(std::move(graph_), Device::parse(command_.target.device), options);
    const std::vector<View> inputs(inputs_.begin(), inputs_.end()), outputs(outputs_.begin(), outputs_.end());
    program.run(inputs, outputs, {.profile = &result_.steps});
    result_.seconds = measure([&] { program.run(inputs, outputs); }, command_.repetition, program.device()).median;
    for (const View& view : {inputs[0], outputs[0]})
      result_.bytes += static_cast<double>(element_count(view.shape) * size_of(view.dtype));
    return result_;
  }

 private:
  static std::string driver_of(const Problem& problem, const BenchCommand& command) {
    if (!problem.driver.empty()) return problem.driver;
    const std::string_view text = without_name(problem.descriptor);
    if (command.deconvolution) return "deconv";
    if (text.find_first_of("0123456789") == 0) return "matmul";
    const Entries entries(text);
    return !entries.has("oc") && !entries.has("g") ? "pool" : entries.image().empty() ? "ip" : "conv";
  }

  std::string option(const std::string& name, const std::string& usual = {}) const {
    const auto found = problem_.options.find(name);
    return found == problem_.options.end() || found->second.empty() ? usual
           : name.ends_with("tag")                                  ? found->second
                                                                    : lower_case(found->second);
  }
  double number(const std::string& name, double usual) const {
    return option(name).empty() ? usual : parse_number(option(name));
  }
  int axis(int usual) const { return static_cast<int>(std::clamp<double>(number("axis", usual), -max_rank, max_rank)); }
  bool is_backward() const { return direction_.starts_with("bwd"); }
  bool has_flag(char letter) const { return option("flags").find(letter) != std::string::npos; }
  bool is_one_of(std::initializer_list<std::string_view> names) const { return std::ranges::count(names, driver_) > 0; }
  int64_t batch(int64_t given) const {
    const int64_t chosen = command_.batch > 0 ? command_.batch : parse_size(option("mb", "0"));
    return chosen > 0 ? chosen : given;
  }

  /// Of the first source, of the weights or other sources, and of the result.
  DType type(size_t role) const {
    if (role == 2 && !option("ddt").empty()) return type_named(option("ddt"));
    const std::string given = option("sdt", option("dt", option("cfg", command_.type)));
    const std::vector<std::string_view> names = split(given, ":");
    return type_named(names[role == 2 && !option("sdt").empty() ? 0 : std::min(role, names.size() - 1)]);
  }

  std::string tag(const std::string& name, size_t index = 0) const {
    const std::string given = option(name, name == "wtag" ? "any" : option("tag", option("stag", "any")));
    const std::vector<std::string_view> tags = split(given, ":");
    const std::string chosen(tags[std::min(index, tags.size() - 1)]);
    return chosen == "any" && name == "dtag" && !is_one_of({"matmul", "ip", "rnn"}) ? tag("stag") : chosen;
  }

  Tensor random(const Dims& shape, DType dtype) {
    Graph graph;
    const Value x = graph.input("x", f32, shape);
    graph.output(is_float(dtype) ? cast(x, dtype) : quantize(x, dtype, {graph.scalar(0.125)}));
    return compile(graph).run({random_floats(shape, random_)})[0];
  }

  /// The same memory, in the tag's order.
  Tensor laid_out(const Tensor& dense, const std::string& tag) const {
    View view = dense;
    const bool is_image = is_one_of({"conv", "deconv", "pool", "resampling", "lrn", "bnorm", "gnorm"});
    view.strides = strides_for(view.shape, tag, is_image && command_.layout == "nhwc");
    return {view, dense.owner()};
  }

  Value input(const Dims& shape, DType dtype, const std::string& tag) {
    inputs_.push_back(laid_out(Tensor::copy_of(random(shape, dtype), Device::parse(command_.target.device)), tag));
    return graph_.input(std::to_string(inputs_.size()), dtype, shape);
  }

  void output(const Value& y, DType dtype, const std::string& tag) {
    graph_.output(y.dtype() == dtype || is_float(dtype) ? cast(y, dtype)
                                                        : quantize(cast(y, f32), dtype, {graph_.scalar(0.5)}));
    outputs_.push_back(laid_out(Tensor(dtype, y.shape(), Device::parse(command_.target.device)), tag));
  }

  /// Quantized elements get the zero point and the groups that the attributes give an argument.
  Value as_floats(const Value& x, std::string_view argument) {
    if (is_float(x.dtype()))
      return x.dtype() == type(1) || !is_one_of({"conv", "deconv", "ip", "matmul"}) ? x : cast(x, f32);
    Quantization quantization{graph_.scalar(0.25), option("attr-zero-points").find(argument) == std::string::npos
                                                       ? Value()
                                                       : graph_.scalar(1, s8)};
    const std::string scales = option("attr-scales");
    for (const std::string_view entry : split(scales, "+")) {
      const std::string_view groups = split(entry, ":").back();
      if (!entry.starts_with(argument) || !groups.ends_with("x1") || driver_ != "matmul") continue;
      Dims shape = x.shape();
      quantization.axis = -2, quantization.group = std::max<int64_t>(parse_shape(groups)[0], 1);
      shape[x.rank() - 2] = (shape[x.rank() - 2] - 1) / quantization.group + 1;
      quantization.scale = graph_.constant(random(shape, f32));
    }
    return dequantize(x, quantization);
  }

  Value source(const Dims& shape) {
    const size_t index = sources_.size();
    const Value x = as_floats(input(shape, type(index > 0), tag("stag", index)), "src");
    return sources_.emplace_back(index ? cast(x, sources_[0].dtype()) : x);
  }

  /// A constant, unless it is learned, or is a matmul's second operand in a plain layout.
  Value weights(const Dims& shape, std::optional<DType> own_type = {}) {
    const DType dtype = own_type.value_or(type(1));
    const bool is_plain =
        driver_ == "matmul" && !own_type && tag("wtag").find_first_not_of("abcdefghijklx") == std::string::npos;
    const Value w = is_backward() || is_plain ? input(shape, dtype, is_plain ? tag("wtag") : "abx")
                                              : graph_.constant(random(shape, dtype));
    return weights_.emplace_back(cast(as_floats(w, "wei"), sources_[0].dtype()));
  }

  Value with_bias(const Value& y, int axis) {
    const bool has_bias = direction_.ends_with('b') || option("bia-dt", option("bia_dt", "undef")) != "undef";
    return has_bias ? y + weights(joined({y.shape()[axis]}, Dims::filled(y.rank() - 1 - axis, 1)), f32) : y;
  }

  Value post_processed(const Value& y, const std::vector<std::string_view>& words) {
    if (words[0] == "sum") return y + cast(as_floats(input(y.shape(), type(2), tag("dtag")), "dst"), y.dtype());
    const auto operand = [&] {
      const size_t place = words[0] == "prelu" ? 1 : 2;
      const std::string_view policy = words.size() > place ? words[place] : "common";
      const int64_t mask = policy == "common"       ? 0
                           : policy == "per_oc"     ? 1 << (driver_ == "matmul" ? y.rank() - 1 : 1)
                           : policy == "per_tensor" ? -1
                           : policy.starts_with("per_dim_")
                               ? std::accumulate(policy.begin() + 8, policy.end(), 0,
                                                 [](int bits, char digit) { return bits | 1 << (digit & 15); })
                               : parse_size(policy);
      Dims shape = y.shape();
      for (int axis = 0; axis < shape.size(); ++axis) shape[axis] = mask >> axis & 1 ? shape[axis] : 1;
      return as_floats(input(shape, words.size() > 1 && place == 2 ? type_named(words[1]) : f32, tag("dtag")), "dst");
    };
    if (Value result = combined(words[0], y, operand)) return result;
    return activated(words[0], y, words.size() > 1 ? parse_number(words[1]) : 0,
                     words.size() > 2 ? parse_number(words[2]) : 0);
  }

  Value forward() {
    if (is_one_of({"conv", "deconv", "pool"})) return windowed(parse_window(text_, driver_ == "deconv"));
    if (is_one_of({"ip", "resampling", "lrn", "bnorm", "gnorm"})) return of_image(Entries(text_));
    if (driver_ == "rnn") return recurrent(Entries(text_));
    if (driver_ == "matmul") {
      const auto [left, right] = parse_matmul(text_);
      const Value x = source(left);
      return with_bias(matmul(x, weights(right)), left.size() - 1);
    }
    std::vector<Dims> shapes;
    for (const std::string_view shape : split(text_, ":")) shapes.push_back(parse_shape(shape));
    if (shapes[0].empty()) fail("expected sizes such as 8x64x56x56");
    if (is_one_of({"softmax", "eltwise"})) shapes[0][0] = batch(shapes[0][0]);
    return of_shapes(source(shapes[0]), shapes);
  }

  Value windowed(WindowProblem problem) {
    const auto filters = [&](int64_t whole, int64_t grouped) {
      return weights(joined({whole, grouped / problem.groups}, problem.kernel));
    };
    Value x = source(joined({batch(problem.batch), problem.input_channels}, problem.input));
    if (driver_ == "deconv")
      return with_bias(conv_transpose(x, filters(problem.input_channels, problem.output_channels), {}, problem.window,
                                      problem.groups),
                       1);
    x = crop(x, problem.window);
    if (driver_ == "conv")
      return with_bias(
          conv(x, filters(problem.output_channels, problem.input_channels), {}, problem.window, problem.groups), 1);
    const std::string kind = option("alg", command_.pooling);
    if (kind.ends_with("max")) return max_pool(x, problem.kernel, problem.window);
    return average_pool(x, problem.kernel, problem.window, false, kind == "avg_p" || kind.ends_with("include_padding"));
  }

  Value of_image(const Entries& entries) {
    const Dims start = {batch(entries.get("mb", 2)), entries.positive("ic")}, shape = joined(start, entries.image());
    if (driver_ == "ip") {
      const int64_t features = element_count(joined({start[1]}, entries.image()));
      const Value x = source({start[0], features});
      return with_bias(matmul(x, weights({features, entries.positive("oc")})), 1);
    }
    const Value x = source(shape);
    if (driver_ == "resampling")
      return resize(x, joined(start, entries.image('o')),
                    {algorithm_.ends_with("linear") ? Resampling::Mode::linear : Resampling::Mode::nearest});
    if (driver_ == "lrn") {
      const int64_t size = entries.positive("ls", 5);
      if (algorithm_.find("within") == std::string::npos || x.rank() == 2) return lrn(x, size);
      const Dims margin = Dims::filled(x.rank() - 2, size / 2), kernel = Dims::filled(x.rank() - 2, size | 1);
      return x * pow(1 + 1e-4 * average_pool(square(x), kernel, {{}, {}, margin, margin}, false, true), -0.75);
    }
    const Value scale = has_flag('c') ? weights({start[1]}, f32) : Value(),
                shift = has_flag('h') ? weights({start[1]}, f32) : Value();
    if (driver_ == "gnorm") return group_norm(x, entries.get("g", 1), scale, shift);
    const Value statistic = graph_.constant(convert(random({start[1]}, u8), f32)) + 1;
    Value y =
        has_flag('g') ? batch_norm(x, statistic, statistic, scale, shift) : batch_norm_training(x, scale, shift).output;
    if (has_flag('a')) y = y + source(shape);
    return has_flag('r') || has_flag('a') ? relu(y) : y;
  }

  Value of_shapes(const Value& x, const std::vector<Dims>& shapes) {
    if (driver_ == "reorder") return x;
    if (driver_ == "eltwise") return activated(option("alg", "relu"), x, number("alpha", 0), number("beta", 0));
    if (driver_ == "softmax")
      return algorithm_.find("log") == std::string::npos ? softmax(x, axis(1)) : log_softmax(x, axis(1));
    if (driver_ == "lnorm") {
      const Value scale = has_flag('c') ? weights({shapes[0].back()}, f32) : Value();
      return has_flag('m') ? rms_norm(x, scale)
                           : layer_norm(x, scale, has_flag('h') ? weights({shapes[0].back()}, f32) : Value());
    }
    if (driver_ == "shuffle") {
      if (axis(1) < 0 || axis(1) >= x.rank()) fail("the axis is {}; expected 0 to {}", axis(1), x.rank() - 1);
      const Value places = arange(graph_.scalar(0, s32), shapes[0][axis(1)]);
      return gather(x, reshape(transpose(reshape(places, {-1, parse_size(option("group", "1"))})), {-1}), axis(1));
    }
    if (driver_ == "sum") {
      Value total = x;
      const std::string types = option("sdt");
      for (size_t count = std::max<size_t>(split(types, ":").size(), 2); sources_.size() < count;)
        total = total + source(shapes[0]);
      return total;
    }
    if (shapes.size() < 2 && driver_ != "concat") fail("expected two shapes, such as 8x64x56x56:1x64x1x1");
    if (driver_ == "reduction") return reduced(x, shapes[1]);
    if (driver_ == "prelu") return leaky_relu(x, weights(shapes[1]));
    for (size_t index = 1; index < shapes.size(); ++index)
      source(joined(shapes[index], Dims::filled(std::max(x.rank() - shapes[index].size(), 0), 1)));
    if (driver_ == "concat") return concat(sources_, axis(1));
    if (Value y = combined(option("alg", "add"), x, [&] { return sources_[1]; })) return y;
    fail("{:?} can't be timed", algorithm_);
  }

  Value reduced(const Value& x, const Dims& kept) const {
    if (kept.size() != x.rank())
      fail("the two shapes have {} and {} axes; expected the same number", x.rank(), kept.size());
    Dims axes;
    for (int axis = 0; axis < kept.size(); ++axis)
      if (kept[axis] != x.shape()[axis]) axes.push_back(axis);
    const std::string_view name = without_prefix(algorithm_, "reduction_");
    if (name.starts_with("norm")) return sqrt(reduce_sum(square(x), axes, true));
    return (name == "max"    ? reduce_max
            : name == "min"  ? reduce_min
            : name == "mul"  ? reduce_prod
            : name == "mean" ? reduce_mean
                             : reduce_sum)(x, axes, true);
  }

  Value recurrent(const Entries& entries) {
    const int64_t state = entries.positive("sic"), width = entries.get("dhc", state), layers = entries.get("l", 1);
    const Value x = source({entries.get("t", 1), batch(entries.get("mb", 2)), entries.get("slc", state)});
    const bool is_lstm = algorithm_.ends_with("lstm"), is_gru = algorithm_.ends_with("gru");
    const int64_t rows = width * (is_lstm  ? 4
                                  : is_gru ? 3
                                           : 1),
                  projected = is_lstm ? entries.get("dic", width) : width;
    if (layers > 1024) fail("l is {}; expected at most 1024", layers);
    const std::string sides = option("direction");
    std::vector<Value> sequences;
    for (int side = 0; side < 1 + (sides.ends_with("concat") || sides.ends_with("sum")); ++side) {
      std::vector<RecurrentWeights> stack;
      for (int64_t layer = 0; layer < layers; ++layer)
        stack.push_back({weights({rows, layer ? projected : x.shape()[2]}),
                         weights({rows, projected}),
                         weights({rows}, f32),
                         {},
                         {},
                         projected == width ? Value() : weights({projected, width})});
      RecurrentOptions options{.reset_after_product = algorithm_.starts_with("lbr")};
      if (side == 1 || sides.ends_with("right2left")) options.direction = RecurrentOptions::Direction::reverse;
      if (!is_lstm && !is_gru)
        options.activations = {[&](const Value& sum) { return activated(option("activation", "relu"), sum, 0, 0); }};
      sequences.push_back((is_lstm ? lstm : is_gru ? gru : rnn)(x, stack, options).output);
    }
    return sides.ends_with("sum") ? sequences[0] + sequences[1] : concat(sequences, 2);
  }

  const Problem& problem_;
  const BenchCommand& command_;
  const std::string_view text_;
  const std::string driver_, direction_, algorithm_;
  std::mt19937 random_;
  Graph graph_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<Value> sources_, weights_;
  Measurement result_{};
};

}  // namespace

Measurement measure(const Problem& problem, const BenchCommand& command) { return Workload(problem, command).run(); }

}  // namespace kiln::cli
