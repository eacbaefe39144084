#include "builder.hpp"

#include <cmath>

namespace kiln::dnnl {
namespace {

/// The sizes on the mask's axes, and 1 on the others.
Dims masked(Dims shape, int mask) {
  for (int axis = 0; axis < shape.size(); ++axis)
    if (!(mask >> axis & 1)) shape[axis] = 1;
  return shape;
}

Dims shape_of_factors(const Factors& factors, const Dims& tensor) {
  Dims shape = masked(tensor, factors.mask);
  for (int i = 0; i < factors.groups.size(); ++i) {
    const int axis = shape.size() - 2 + i;
    support(axis >= 0 && tensor[axis] % factors.groups[i] == 0, "groups of {} in a tensor of {}", factors.groups,
            tensor);
    if (factors.mask >> axis & 1) shape[axis] /= factors.groups[i];
  }
  return shape;
}

}  // namespace

Value spread(Value factors, const Dims& shape) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    Dims sizes = factors.shape();
    if (sizes[axis] == 1 || sizes[axis] == shape[axis]) continue;
    Dims repeated = sizes;
    repeated.insert(axis + 1, shape[axis] / sizes[axis]);
    sizes[axis] = shape[axis];
    factors = reshape(expand(unsqueeze(factors, {axis + 1}), repeated), sizes);
  }
  return factors;
}

Window Builder::window() const {
  Window window{primitive_.parameter<Dims>(dnnl_query_strides), primitive_.parameter<Dims>(dnnl_query_dilations),
                primitive_.parameter<Dims>(dnnl_query_padding_l), primitive_.parameter<Dims>(dnnl_query_padding_r)};
  for (int64_t& dilation : window.dilations) dilation += dilation < INT32_MAX;
  return window;
}

const Layout& Builder::layout(int argument) const {
  require(has(argument), "argument {} has no descriptor", argument);
  return primitive_.layout(argument);
}

void Builder::choose(int argument, const Dims& order) {
  if (has(argument) && layout(argument).is_any())
    declare(argument,
            Layout::dense(dims(argument), type(argument),
                          order.size() == layout(argument).rank() ? order : row_major(layout(argument).rank())));
}

void Builder::choose_like(int argument, int model) {
  if (has(argument) && layout(argument).is_any()) declare(argument, layout(model).like(dims(argument), type(argument)));
}

void Builder::choose_packed(int argument, const Dims& order) {
  chose_packing_ = layout(argument).is_any();
  if (chose_packing_ || layout(argument).packed_bytes) primitive_.packed_argument = argument;
  choose(argument, order);
}

Layout Builder::workspace_like(int argument, dnnl_data_type_t type) const {
  return has(DNNL_ARG_WORKSPACE) ? layout(DNNL_ARG_WORKSPACE) : layout(argument).like(dims(argument), type);
}

void Builder::require_alike(int first, int second) const {
  require(dims(first) == dims(second), "argument {} is {}, but argument {} is {}", first, dims(first), second,
          dims(second));
}

void Builder::fold_channel_blocks() {
  const Layout& first = primitive_.layouts.begin()->second;
  const auto folds = [&](const auto& entry) {
    const Layout& layout = entry.second;
    return layout.rank() == 0 ||
           (layout.block_axes == Dims{1} && layout.block_sizes == first.block_sizes && layout.padded == layout.dims &&
            part_of(layout.dims, 0, 2) == part_of(first.dims, 0, 2) && layout.rank() == first.rank() &&
            layout.is_dense() && layout.order() == row_major(layout.rank()));
  };
  folds_blocks_ = std::ranges::all_of(primitive_.layouts, folds) &&
                  std::ranges::all_of(attributes().post_ops.list,
                                      [](const PostOp& op) { return is_one_of(op.kind, dnnl_eltwise, dnnl_sum); });
}

Layout Builder::stored(int argument) const {
  const Layout& given = layout(argument);
  require(!given.is_any(), "the layout of argument {} can't be `any`", argument);
  if (!folds_blocks_ || given.block_axes.empty()) return given;
  const int64_t block = given.block_sizes[0];
  Layout folded = Layout::dense(joined({given.dims[0] * given.dims[1] / block, block}, part_of(given.dims, 2)),
                                given.type, channels_last(given.rank()));
  folded.offset = given.offset;
  return folded;
}

Value Builder::read(int argument, const Layout& layout) {
  primitive_.inputs.push_back({argument, layout.offset * bits_of(layout.type) / 8});
  return ports_.read(layout);
}

Value Builder::input(int argument) {
  if (!values_.contains(argument)) values_[argument] = read(argument, stored(argument));
  return values_[argument];
}

Value Builder::placeholder(int argument) {
  const Dims shape = stored(argument).dims;
  return read(Primitive::unread,
              Layout::strided(shape, type(argument) == dnnl_f64 ? dnnl_f64 : dnnl_f32, Dims::filled(shape.size(), 0)));
}

void Builder::output(int argument, const Value& value) {
  const Layout layout = stored(argument);
  ports_.write(layout, value);
  primitive_.outputs.push_back({argument, layout.offset * bits_of(layout.type) / 8});
}

const Factors* Builder::find_factors(int argument) const {
  const auto found = attributes().factors.find(argument);
  return found == attributes().factors.end() ? nullptr : &found->second;
}

Value Builder::factors(int family, int argument, int axes) {
  const Factors* found = find_factors(family | argument);
  if (!found) return {};
  const Layout& tensor = layout(argument);
  const int mask = found->mask & ((1 << tensor.rank()) - 1);
  support((found->mask == mask || axes == any_axes) && !(mask & ~axes),
          "the mask {} for the scales or zero points of argument {}", found->mask, argument);
  support(found->mode == dnnl_quantization_mode_static_sazp || argument != DNNL_ARG_DST, "computing scales here");
  used_.insert(family | argument);
  Value& value = values_[family | argument];
  if (!value) value = read(family | argument, Layout::dense(shape_of_factors(*found, tensor.dims), found->type));
  return family == DNNL_ARG_ATTR_SCALES ? cast(value, tensor.type == dnnl_f64 ? f64 : f32) : cast(value, s32);
}

Value Builder::dequantized(int argument, std::optional<int> scale_axes, std::optional<int> zero_axes) {
  const Value scale = scale_axes ? factors(DNNL_ARG_ATTR_SCALES, argument, *scale_axes) : Value(),
              zero = zero_axes && is_whole(type(argument)) ? factors(DNNL_ARG_ATTR_ZERO_POINTS, argument, *zero_axes)
                                                           : Value();
  Value x = input(argument);
  if (zero) x = widened(x) - spread(widened(zero), x.shape());
  return scale ? widened(x) * spread(scale, x.shape()) : x;
}

Value Builder::post_op(size_t index, const Value& value, int kinds) {
  const PostOp& op = attributes().post_ops.list[index];
  const int kind = op.kind == dnnl_eltwise  ? activations
                   : op.kind == dnnl_binary ? binaries
                   : op.kind == dnnl_sum    ? sums
                   : op.kind == dnnl_prelu  ? prelus
                                            : 0;
  support(kind & kinds, "a {} post-op here", dnnl_prim_kind2str(op.kind));
  const Value x = widened(value);
  const Dims shape = x.shape();
  const auto operand = [&](int role, const Layout& given) {
    const int argument = DNNL_ARG_ATTR_MULTIPLE_POST_OP(static_cast<int>(index)) | role;
    declare(argument, given);
    if (given.dims == dims(DNNL_ARG_DST)) choose_like(argument, DNNL_ARG_DST);
    choose(argument, {});
    require(given.rank() == shape.size() || given.kind == dnnl_format_kind_host_scalar,
            "the operand of post-op {} is {}, but the result is {}", index, given.dims, shape);
    return cast(input(argument), x.dtype());
  };
  if (kind == activations) return activate(op.algorithm, x, op.alpha, op.beta);
  if (kind == prelus)
    return leaky_relu(
        x, operand(DNNL_ARG_WEIGHTS, Layout::dense(masked(shape, op.mask), dnnl_f32, channels_last(shape.size()))));
  if (kind == binaries)
    return binary(op.algorithm, x, operand(DNNL_ARG_SRC_1, op.second),
                  op.third.rank() ? operand(DNNL_ARG_SRC_2, op.third) : Value());
  Layout earlier = stored(DNNL_ARG_DST);
  support(!op.type || bits_of(op.type) == bits_of(earlier.type), "a sum that reads {} as {}", earlier.type, op.type);
  support(!op.zero_point || (is_whole(op.type ? op.type : earlier.type) && is_whole(type(DNNL_ARG_SRC))),
          "a zero point in a sum of floats");
  if (op.type) earlier.type = op.type;
  Value term = cast(read(DNNL_ARG_DST, earlier), x.dtype());
  if (op.zero_point) term = term - op.zero_point;
  return x + (op.alpha == 1 ? term : term * op.alpha);
}

Value Builder::dynamically_scaled(const Value& value, const Factors& scales) {
  constexpr int argument = DNNL_ARG_ATTR_SCALES | DNNL_ARG_DST;
  const Dims shape = value.shape(), groups = shape_of_factors(scales, shape);
  const dnnl_data_type_t result = type(DNNL_ARG_DST);
  const double highest = result == dnnl_f8_e5m2 ? 57344 : result == dnnl_f8_e4m3 ? 448 : 6;
  const bool is_power = scales.mode == dnnl_quantization_mode_dynamic_mx;
  support(is_one_of(result, dnnl_f8_e5m2, dnnl_f8_e4m3, dnnl_f4_e2m1) && is_power == (scales.type == dnnl_e8m0) &&
              groups.back() > 0 && part_of(groups, 0, shape.size() - 1) == part_of(shape, 0, shape.size() - 1),
          "computing {} scales for groups of {} in {}", scales.type, scales.groups, result);
  const Value grouped = reshape(value, joined(groups, {shape.back() / groups.back()})),
              largest = reduce_max(abs(grouped), {-1});
  const Value scale = is_power ? power_below(largest / std::exp2(std::floor(std::log2(highest))))
                               : widened(converted(minimum(largest / highest, 448), dtype_of(scales.type)));
  used_.insert(argument);
  declare(argument, Layout::dense(groups, scales.type));
  output(argument, scale);
  return reshape(clip(grouped / unsqueeze(where(equal(scale, 0), 1, scale), {-1}), -highest, highest), shape);
}

void Builder::finish(Value value, int post_ops, std::optional<int> scale_axes, std::optional<int> zero_axes,
                     size_t first) {
  for (size_t index = first; index < attributes().post_ops.list.size(); ++index)
    value = post_op(index, value, post_ops);
  is_finished_ = true;
  const int scaled = first > 0 ? DNNL_ARG_ATTR_POST_OP_DW | DNNL_ARG_DST : DNNL_ARG_DST;
  if (const Factors* scales = scale_axes ? find_factors(DNNL_ARG_ATTR_SCALES | scaled) : nullptr) {
    if (scales->mode != dnnl_quantization_mode_static_sazp && scale_axes == any_axes)
      value = dynamically_scaled(widened(value), *scales);
    else
      value = widened(value) *
              spread(cast(reciprocal(factors(DNNL_ARG_ATTR_SCALES, scaled, *scale_axes)), widened(value).dtype()),
                     value.shape());
  }
  if (const Value zero = zero_axes ? factors(DNNL_ARG_ATTR_ZERO_POINTS, DNNL_ARG_DST, *zero_axes) : Value())
    value = widened(value) + spread(cast(zero, widened(value).dtype()), value.shape());
  output(DNNL_ARG_DST, value);
}

Value Builder::rnn_scales(const RnnScales& list, const Dims& shape) {
  const Dims sizes = masked(shape, list.mask);
  require(std::ssize(list.scales) == element_count(sizes), "there are {} scales for weights of {} and the mask {}",
          list.scales.size(), shape, list.mask);
  support(std::ranges::none_of(list.scales, [](float scale) { return std::isnan(scale); }),
          "scales that come at run time");
  return graph().constant(view(list.scales.data(), sizes));
}

void Builder::plan() {
  const dnnl_primitive_attr& given = attributes();
  support(is_finished_ || given.post_ops.list.empty(), "post-ops here");
  for (const auto& [argument, factors] : given.factors)
    support(used_.contains(argument), "the scales or zero points of argument {:#x} here", argument);
  support(given.rounding.empty(), "stochastic rounding");
  support(given.dropout_seed_type == dnnl_data_type_undef, "dropout");
  support(takes_rnn_scales || (given.rnn_scale == 1 && given.rnn_shift == 0 && given.rnn_weights == RnnScales() &&
                               given.rnn_projection == RnnScales()),
          "an RNN's scales here");
  if (std::ranges::all_of(ports_.outputs, [](const View& view) { return element_count(view.shape) == 0; })) return;

  std::vector<int> weights;
  const auto packed = std::ranges::find(primitive_.inputs, primitive_.packed_argument, &Primitive::Port::argument);
  if (packed != primitive_.inputs.end()) weights.push_back(static_cast<int>(packed - primitive_.inputs.begin()));
  const PlannedProgram& program =
      primitive_.program.emplace(std::move(ports_.graph), ports_.inputs, ports_.outputs, weights, options);
  if (given.scratchpad_mode == dnnl_scratchpad_mode_user && program.scratch_bytes() > 0)
    declare(DNNL_ARG_SCRATCHPAD, Layout::dense({program.scratch_bytes()}, dnnl_u8));
  if (!chose_packing_ || program.packed_bytes() == 0) return;
  Layout& layout = primitive_.layouts[primitive_.packed_argument];
  layout.kind = dnnl_format_kind_opaque;
  layout.packed_format = program.packed_format(), layout.packed_bytes = program.packed_bytes();
  layout.packer =
      std::make_shared<const Packer>(Packer{program, ports_.inputs.size(), static_cast<size_t>(weights[0])});
}

}  // namespace kiln::dnnl
