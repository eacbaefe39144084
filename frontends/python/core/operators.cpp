// <kiln/ops.hpp>, as it is. Names, defaults and documentation are in kiln/_operators.py.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <kiln/backward.hpp>
#include <kiln/decoding.hpp>
#include <kiln/ops.hpp>
#include <kiln/quantization.hpp>
#include <kiln/sampling.hpp>
#include <kiln/training.hpp>

#include "bindings.hpp"

namespace nanobind::detail {

/// Reads a Python object as the first of the alternatives that fits it.
template <class Result, class... Alternatives>
struct first_fit_caster {
  using Value = Result;
  template <class>
  using Cast = Result;
  static constexpr auto Name = union_name(make_caster<Alternatives>::Name...);

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return (read<Alternatives>(source) || ...);
  }
  template <class>
  bool can_cast() const noexcept {
    return true;
  }
  explicit operator Result() { return value; }

  template <class Alternative>
  bool read(handle source) {
    Alternative alternative{};
    if (!try_cast(source, alternative, false)) return false;
    value = Result(alternative);
    return true;
  }

  Result value = kiln::Value();
};

template <>
struct type_caster<kiln::Operand> : first_fit_caster<kiln::Operand, kiln::Value, bool, int64_t, double> {};
template <>
struct type_caster<kiln::Sizes> : first_fit_caster<kiln::Sizes, kiln::Value, kiln::Dims> {};

/// A list of the values that it has.
struct values_caster {
  static constexpr auto Name = const_name("list");

  static handle listed(std::initializer_list<kiln::Value> all) {
    list values;
    for (const kiln::Value& value : all)
      if (value) values.append(kiln::Value(value));
    return values.release();
  }
  static handle from_cpp(const kiln::NormResult& result, rv_policy, cleanup_list*) noexcept {
    return listed({result.output, result.mean, result.variance});
  }
  static handle from_cpp(const kiln::NormGradients& result, rv_policy, cleanup_list*) noexcept {
    return listed({result.x, result.scale, result.shift, result.residual});
  }
};
template <>
struct type_caster<kiln::NormResult> : values_caster {};
template <>
struct type_caster<kiln::NormGradients> : values_caster {};

}  // namespace nanobind::detail

namespace kiln::python {
namespace {

void bind_options(nb::module_& ops) {
  nb::enum_<PadMode>(ops, "PadMode")
      .value("constant", PadMode::constant)
      .value("reflect", PadMode::reflect)
      .value("edge", PadMode::edge)
      .value("wrap", PadMode::wrap);
  nb::enum_<ScatterMode>(ops, "ScatterMode")
      .value("set", ScatterMode::set)
      .value("add", ScatterMode::add)
      .value("mul", ScatterMode::mul)
      .value("max", ScatterMode::max)
      .value("min", ScatterMode::min);
  nb::enum_<Window::Padding>(ops, "Padding")
      .value("valid", Window::Padding::given)
      .value("same", Window::Padding::same_upper)
      .value("same_lower", Window::Padding::same_lower);
  nb::enum_<Resampling::Mode>(ops, "Mode")
      .value("nearest", Resampling::Mode::nearest)
      .value("linear", Resampling::Mode::linear)
      .value("cubic", Resampling::Mode::cubic);
  nb::enum_<GridSampling::Border>(ops, "Border")
      .value("zeros", GridSampling::Border::zeros)
      .value("edge", GridSampling::Border::edge)
      .value("reflect", GridSampling::Border::reflect);
  nb::enum_<GridSampling::Units>(ops, "Units")
      .value("edges", GridSampling::Units::edges)
      .value("centres", GridSampling::Units::centres)
      .value("pixels", GridSampling::Units::pixels);
  nb::enum_<Resampling::Coordinates>(ops, "Coordinates")
      .value("half_pixel", Resampling::Coordinates::half_pixel)
      .value("half_pixel_symmetric", Resampling::Coordinates::half_pixel_symmetric)
      .value("pytorch_half_pixel", Resampling::Coordinates::pytorch_half_pixel)
      .value("align_corners", Resampling::Coordinates::align_corners)
      .value("asymmetric", Resampling::Coordinates::asymmetric);
  nb::enum_<Resampling::Rounding>(ops, "Rounding")
      .value("half_down", Resampling::Rounding::half_down)
      .value("half_up", Resampling::Rounding::half_up)
      .value("floor", Resampling::Rounding::floor)
      .value("ceil", Resampling::Rounding::ceil);

  nb::class_<Window>(ops, "Window").def(nb::init<Dims, Dims, Dims, Dims, Window::Padding>());
  nb::class_<Resampling>(ops, "Resampling")
      .def(nb::init<Resampling::Mode, Resampling::Coordinates, Resampling::Rounding, bool, bool, double>());
  nb::class_<GridSampling>(ops, "GridSampling")
      .def(nb::init<Resampling::Mode, GridSampling::Border, GridSampling::Units>());
}

void bind_training(nb::module_& ops) {
  ops.def("dropout", [](const Value& x, double probability, const Value& seed) {
    const auto [output, mask] = dropout(x, probability, seed);
    return std::vector{output, mask};
  });
  ops.def("fused_batch_norm", [](const std::vector<Value>& values, bool use_running, double momentum, double epsilon,
                                 bool relu) {
    const auto [output, mean, variance, running_mean, running_variance, mask] =
        fused_batch_norm(values.at(0), values.at(1), values.at(2),
                         {values.at(3), values.at(4), use_running, momentum, epsilon, values.at(5), relu});
    return nb::steal(nb::detail::values_caster::listed({output, mean, variance, running_mean, running_variance, mask}));
  });
}

/// The mask is an argument of its own, so that Python's tracing finds it.
void bind_attention(nb::module_& ops) {
  using Keys = std::optional<int64_t>;
  nb::class_<AttentionOptions>(ops, "AttentionOptions")
      .def(nb::new_([](bool causal, std::optional<double> scale, Keys before, Keys after) {
             return AttentionOptions{{}, causal, scale, before, after};
           }),
           nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none());
  static constexpr auto masked = [](AttentionOptions options, const Value& mask) {
    options.mask = mask;
    return options;
  };
  using In = const Value&;
  using Options = const AttentionOptions&;
  ops.def("attention",
          [](In q, In k, In v, In mask, Options options) { return attention(q, k, v, masked(options, mask)); });
  ops.def("attention_log_sum_exp", [](In q, In k, In v, In mask, Options options) {
    return attention_log_sum_exp(q, k, v, masked(options, mask));
  });
  ops.def("attention_gradients", [](In q, In k, In v, In output, In log_sum_exp, In dy, In mask, Options options) {
    const AttentionGradients by = attention_gradients(q, k, v, output, log_sum_exp, dy, masked(options, mask));
    return std::vector{by.q, by.k, by.v};
  });
  ops.def("cached_attention", [](In q, In k, In v, const std::vector<Value>& cache, In mask, Options options) {
    return cached_attention(q, k, v, {cache.at(0), cache.at(1), cache.at(2), cache.at(3), cache.at(4)},
                            masked(options, mask));
  });
}

void bind_quantization(nb::module_& ops) {
  ops.def("quantize",
          [](const Value& x, DType dtype, const Value& scale, const Value& zero_point, int axis, int64_t group) {
            return quantize(x, dtype, {scale, zero_point, axis, group});
          });
  ops.def("dequantize", [](const Value& x, const Value& scale, const Value& zero_point, int axis, int64_t group) {
    return dequantize(x, {scale, zero_point, axis, group});
  });
  ops.def("fit_quantization", [](const Value& x, DType dtype, const Dims& axes, int64_t group, bool symmetric) {
    const Quantization fit = fit_quantization(x, dtype, axes, group, symmetric);
    return symmetric ? std::vector{fit.scale} : std::vector{fit.scale, fit.zero_point};
  });
}

}  // namespace

void bind_operators(nb::module_& module) {
  nb::dict arities;
  for (const ElementwiseInfo& info : elementwise_operators()) arities[to_text(info.name)] = info.arity;
  module.attr("elementwise_arities") = arities;

  nb::module_ ops = module.def_submodule("ops");
  bind_options(ops);
  bind_quantization(ops);
  bind_training(ops);
  // clang-format off
#define BIND(name) ops.def(#name, kiln::name);
  BIND(elementwise) BIND(cast)
  BIND(shape_of) BIND(reshape) BIND(transpose) BIND(expand) BIND(squeeze) BIND(unsqueeze) BIND(slice) BIND(concat)
  BIND(pad) BIND(arange) BIND(gather) BIND(gather_elements) BIND(gather_nd)
  BIND(reduce_sum) BIND(reduce_mean) BIND(reduce_prod) BIND(reduce_max) BIND(reduce_min) BIND(reduce_variance)
  BIND(argmax) BIND(argmin) BIND(cumsum)
  BIND(softmax) BIND(log_softmax) BIND(layer_norm) BIND(rms_norm) BIND(group_norm) BIND(instance_norm)
  BIND(batch_norm) BIND(lrn)
  BIND(layer_norm_training) BIND(rms_norm_training) BIND(group_norm_training) BIND(batch_norm_training)
  BIND(matmul) BIND(conv) BIND(conv_transpose) BIND(max_pool) BIND(average_pool) BIND(resize) BIND(rescale)
  BIND(pack) BIND(unpack) BIND(matmul_integer) BIND(conv_integer)
  BIND(grid_sample) BIND(rotary_embedding) BIND(grouped_matmul)
  BIND(scatter) BIND(scatter_elements) BIND(scatter_nd) BIND(grad) BIND(stop_gradient) BIND(sum_to) BIND(random_uniform)
  BIND(layer_norm_backward) BIND(rms_norm_backward) BIND(group_norm_backward) BIND(batch_norm_backward)
  BIND(softmax_backward) BIND(log_softmax_backward) BIND(max_pool_indices) BIND(max_pool_backward)
  BIND(conv_data_gradient) BIND(conv_weights_gradient)
#undef BIND
      // clang-format on
      bind_attention(ops);
}

}  // namespace kiln::python
