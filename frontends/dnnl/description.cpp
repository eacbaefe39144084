#include "description.hpp"

#include "formulas.hpp"

namespace kiln::dnnl {
namespace {

constexpr int gradient = DNNL_ARG_DIFF_SRC - DNNL_ARG_SRC;

void add(std::string& list, char separator, const std::string& item) {
  list += (list.empty() ? "" : std::string(1, separator)) + item;
}

std::string sizes_of(const Dims& dims) {
  std::string sizes;
  for (int64_t size : dims) add(sizes, 'x', size == run_time ? "*" : std::to_string(size));
  return sizes;
}

int mask_of(const Dims& dims) {
  int mask = 0;
  for (int axis = 0; axis < dims.size(); ++axis) mask |= (dims[axis] != 1) << axis;
  return mask;
}

/// An argument's layout, or else its gradient's.
const Layout& either(const Primitive& p, int argument) {
  return p.layout(p.layout(argument).rank() ? argument : argument + gradient);
}

std::string tensors_of(const Primitive& p) {
  std::vector<std::pair<std::string, const Layout*>> named;
  const auto name = [&](const std::string& word, int argument) { named.emplace_back(word, &p.layout(argument)); };
  if (p.kind == dnnl_rnn) {
    constexpr std::pair<const char*, int> names[] = {
        {"src_layer", DNNL_ARG_SRC_LAYER},         {"src_iter", DNNL_ARG_SRC_ITER},
        {"src_iter_c", DNNL_ARG_SRC_ITER_C},       {"wei_layer", DNNL_ARG_WEIGHTS_LAYER},
        {"wei_iter", DNNL_ARG_WEIGHTS_ITER},       {"wei_peephole", DNNL_ARG_WEIGHTS_PEEPHOLE},
        {"wei_proj", DNNL_ARG_WEIGHTS_PROJECTION}, {"bias", DNNL_ARG_BIAS},
        {"dst_layer", DNNL_ARG_DST_LAYER},         {"dst_iter", DNNL_ARG_DST_ITER},
        {"dst_iter_c", DNNL_ARG_DST_ITER_C}};
    for (const auto& [word, argument] : names) name(word, argument);
    for (const auto& [word, argument] : names) name(std::string("diff_") + word, argument + gradient);
  } else if (is_one_of(p.kind, dnnl_eltwise, dnnl_lrn, dnnl_batch_normalization, dnnl_prelu, dnnl_shuffle)) {
    named.emplace_back("data", p.layout(DNNL_ARG_DST).rank() && !p.layout(DNNL_ARG_SRC).rank()
                                   ? &p.layout(DNNL_ARG_DST)
                                   : &either(p, DNNL_ARG_SRC));
    name("wei", DNNL_ARG_WEIGHTS), name("diff", p.kind == dnnl_shuffle ? 0 : DNNL_ARG_DIFF_SRC),
        name("diff_wei", DNNL_ARG_DIFF_WEIGHTS);
  } else {
    for (const auto& [argument, layout] : p.layouts)
      if (is_one_of(argument, DNNL_ARG_SRC_1, DNNL_ARG_SRC_2) ||
          (argument >= DNNL_ARG_MULTIPLE_SRC && argument < DNNL_ARG_MULTIPLE_DST))
        name("src", argument);
    named.emplace(named.begin(), "src", &either(p, DNNL_ARG_SRC));
    named.insert(
        named.end(),
        {{"wei", &either(p, DNNL_ARG_WEIGHTS)}, {"bia", &either(p, DNNL_ARG_BIAS)}, {"dst", &either(p, DNNL_ARG_DST)}});
    name("stats", p.kind == dnnl_layer_normalization ? DNNL_ARG_VARIANCE : 0), name("ws", DNNL_ARG_WORKSPACE);
  }
  std::string tensors;
  for (const auto& [word, layout] : named) {
    if (layout->rank() == 0) continue;
    add(tensors, ' ',
        text("{}:{}:{}{}{}:{}:{}:{}:f0", word, layout->type, layout->packed_bytes ? "a" : "",
             layout->padded != layout->dims ? "p" : "", layout->offset ? "0" : "", dnnl_fmt_kind2str(layout->kind),
             layout->packed_bytes ? "" : layout->tag(),
             layout->is_run_time() || layout->is_dense() ? "" : sizes_of(layout->strides)));
    if (word == "bia" && p.kind == dnnl_matmul) tensors += text("_mask{}", mask_of(layout->dims));
  }
  return tensors;
}

std::string description_of(const PostOp& op) {
  const auto numbers = [&](float usual, float second) {
    return second != 0 ? text(":{:g}:{:g}", op.alpha, second) : op.alpha != usual ? text(":{:g}", op.alpha) : "";
  };
  if (op.kind == dnnl_sum) return "sum" + numbers(1, static_cast<float>(op.zero_point));
  if (op.kind == dnnl_eltwise) return dnnl_alg_kind2str(op.algorithm) + numbers(0, op.beta);
  if (op.kind == dnnl_binary) return text("{}:{}:{}", op.algorithm, op.second.type, mask_of(op.second.dims));
  return op.kind == dnnl_prelu ? text("prelu:{}", op.mask)
                               : text("dw:k{}s{}p{}:{}", op.kernel, op.stride, op.padding, op.type);
}

std::string attributes_of(const dnnl_primitive_attr& given) {
  std::string all, scales, zero_points, post_ops;
  if (given.scratchpad_mode == dnnl_scratchpad_mode_user) all = "attr-scratchpad:user";
  if (given.math_mode || given.math_mode_covers_integers)
    add(all, ' ',
        text("attr-fpmath:{}{}", dnnl_fpmath_mode2str(given.math_mode),
             given.math_mode_covers_integers ? ":true" : ""));
  for (const auto& [key, factors] : given.factors) {
    const int argument = key % DNNL_ARG_ATTR_SCALES;
    if (key == argument) continue;
    const std::string name = argument == DNNL_ARG_WEIGHTS ? "wei"
                             : argument == DNNL_ARG_DST   ? "dst"
                             : argument < DNNL_ARG_DST    ? text("src{}", argument - DNNL_ARG_SRC)
                                                          : text("msrc{}", argument - DNNL_ARG_MULTIPLE_SRC);
    add(key & DNNL_ARG_ATTR_SCALES ? scales : zero_points, '+',
        text("{}:{}:{}{}{}", name, factors.mask, factors.type, factors.groups.empty() ? "" : ":",
             sizes_of(factors.groups)));
  }
  for (const PostOp& op : given.post_ops.list) add(post_ops, '+', description_of(op));
  for (const auto& [name, list] : {std::pair{"scales", scales}, {"zero-points", zero_points}, {"post-ops", post_ops}})
    if (!list.empty()) add(all, ' ', text("attr-{}:{}", name, list));
  return all;
}

std::string auxiliary_of(const Primitive& p) {
  const auto algorithm = [&](dnnl_query_t what = dnnl_query_alg_kind) {
    return static_cast<dnnl_alg_kind_t>(p.parameter<int>(what));
  };
  const int axis = p.parameter<int>(dnnl_query_axis_s32), flags = p.parameter<int>(dnnl_query_flags);
  switch (p.kind) {
    case dnnl_eltwise:
      return text("alg:{} alpha:{:g} beta:{:g}", algorithm(), p.parameter<float>(dnnl_query_alpha_f32),
                  p.parameter<float>(dnnl_query_beta_f32));
    case dnnl_softmax: return text("alg:{} axis:{}", algorithm(), axis);
    case dnnl_concat: return text("axis:{}", axis);
    case dnnl_shuffle: return text("axis:{} group:{}", axis, p.parameter<int64_t>(dnnl_query_group_size_s64));
    case dnnl_reduction:
      return text("alg:{} p:{:g} eps:{:g}", algorithm(), p.parameter<float>(dnnl_query_p_f32),
                  p.parameter<float>(dnnl_query_epsilon_f32));
    case dnnl_rnn:
      return text("alg:{} direction:{} activation:{} flags:{}", algorithm(dnnl_query_cell_kind),
                  dnnl_rnn_direction2str(static_cast<dnnl_rnn_direction_t>(p.parameter<int>(dnnl_query_direction))),
                  algorithm(dnnl_query_activation_kind), flags ? "O" : "");
    case dnnl_batch_normalization:
    case dnnl_group_normalization:
    case dnnl_layer_normalization: {
      std::string letters = "flags:";
      for (int bit = 0; bit < 6; ++bit) letters += flags >> bit & 1 ? std::string(1, "GCHRAM"[bit]) : "";
      return letters;
    }
    default: return algorithm() ? text("alg:{}", algorithm()) : "";
  }
}

/// In benchdnn's notation.
std::string problem_of(const Primitive& p) {
  const Dims src = either(p, DNNL_ARG_SRC).dims, weights = either(p, DNNL_ARG_WEIGHTS).dims,
             dst = either(p, DNNL_ARG_DST).dims;
  const auto list = [&](dnnl_query_t what) { return p.parameter<Dims>(what); };
  const auto for_each_axis = [&](const auto& describe) {
    std::string all;
    for (int axis = 2; axis < src.size() && src.size() <= 5; ++axis)
      all += describe(axis, "dhw"[axis + 3 - src.size()]);
    return all;
  };
  const auto image = [&] {
    return for_each_axis([&](int axis, char letter) { return text("i{}{}", letter, src[axis]); });
  };
  const auto windows = [&](const Dims& kernel) {
    return for_each_axis([&](int axis, char letter) {
      return text("_i{0}{1}o{0}{2}k{0}{3}s{0}{4}d{0}{5}p{0}{6}", letter, src[axis], dst[axis], kernel[axis - 2],
                  list(dnnl_query_strides)[axis - 2], list(dnnl_query_dilations)[axis - 2],
                  list(dnnl_query_padding_l)[axis - 2]);
    });
  };
  switch (p.kind) {
    case dnnl_convolution:
    case dnnl_deconvolution:
      return text("{}mb{}_ic{}oc{}{}", weights.size() > src.size() ? text("g{}", weights[0]) : "", src[0], src[1],
                  dst[1], windows(part_of(weights, weights.size() - src.size() + 2)));
    case dnnl_pooling: return text("mb{}ic{}{}", src[0], src[1], windows(list(dnnl_query_kernel)));
    case dnnl_resampling:
      return text("mb{}ic{}{}", src[0], src[1], for_each_axis([&](int axis, char letter) {
                    return text("_i{0}{1}o{0}{2}", letter, src[axis], dst[axis]);
                  }));
    case dnnl_inner_product: return text("mb{}ic{}{}oc{}", src[0], src[1], image(), dst[1]);
    case dnnl_batch_normalization: return text("mb{}ic{}{}", src[0], src[1], image());
    case dnnl_group_normalization:
      return text("g{}mb{}ic{}{}", p.parameter<int64_t>(dnnl_query_group_size_s64), src[0], src[1], image());
    case dnnl_lrn:
      return text("mb{}ic{}{}ls{}beta{:g}", src[0], src[1], image(), p.parameter<int64_t>(dnnl_query_local_size_s64),
                  p.parameter<float>(dnnl_query_beta_f32));
    case dnnl_rnn:
      return text("l{0}t{1}mb{2}sic{3}slc{4}dhc{5}dic{3}", weights[0], src[0], src[1],
                  p.layout(DNNL_ARG_WEIGHTS_ITER).dims[2], src[2], weights[4]);
    case dnnl_matmul:
    case dnnl_prelu: return sizes_of(src) + ":" + sizes_of(weights);
    case dnnl_binary: return sizes_of(src) + ":" + sizes_of(p.layout(DNNL_ARG_SRC_1).dims);
    case dnnl_reduction: return sizes_of(src) + ":" + sizes_of(dst);
    case dnnl_concat: {
      std::string parts;
      for (int argument = DNNL_ARG_MULTIPLE_SRC; p.layouts.contains(argument); ++argument)
        add(parts, ':', sizes_of(p.layout(argument).dims));
      return parts;
    }
    default: return sizes_of(dst);
  }
}

}  // namespace

std::string description_of(const Primitive& primitive) {
  return text("{},{},{},{},{},{},{}", dnnl_prim_kind2str(primitive.kind), implementation_name(),
              dnnl_prop_kind2str(primitive.propagation), tensors_of(primitive), attributes_of(primitive.attributes),
              auxiliary_of(primitive), problem_of(primitive));
}

}  // namespace kiln::dnnl
