#include "graph/split.hpp"

namespace kiln::graph {
namespace {

using expr::Expr;
using expr::Op;
using expr::Reducer;
using ops::Access;
using ops::Step;

/// Takes the first layer of reductions out of a step.
class Splitter {
 public:
  Splitter(ops::Schedule& schedule, const Step& step, const Split& split, const AddStep& add)
      : schedule_(schedule),
        step_(step),
        add_(add),
        early_axes_(step.reduced() & ~(AxisSet{split.keeps_swept} << (step.extents.size() - 1))),
        axis_(split.axis),
        interleaves_(split.interleaves),
        chunk_(split.chunk),
        chunks_(ceil_div(step.extents[axis_], chunk_)),
        row_shape_(replaced(step.extents, early_axes_, 1)),
        chunked_shape_(replaced(row_shape_, 1U << axis_, chunks_)),
        partial_(step) {
    if (split.keeps_swept) widen_row_inputs();
    const std::vector<int> depths = step.formula.reduction_depths();
    partial_.formula.results.clear();
    partial_.outputs.clear();
    for (int id = 0; id < std::ssize(depths); ++id) {
      const expr::Node& node = step.formula.nodes[id];
      if (node.op != Op::reduce || depths[id] != 1) continue;
      if (static_cast<Reducer>(node.bits) == Reducer::spread) add_partial(sum_beside(id));
      add_partial(id);
    }
  }

  void run() {
    add_partial_steps();
    Step combining = combining_step(), rest = rest_of_step();
    std::vector<Step> later = {rest};
    if (!rest.formula.has(Op::reduce)) {
      // Results for rows and for elements part ways.
      later = {
          {ops::Loops{}, replaced(step_.extents, step_.reduced(), 1), {}, rest.formula, rest.inputs, {}, step_.nodes}};
      later[0].formula.results.clear();
      for (size_t output = 0; output < rest.outputs.size(); ++output) add_map(later, rest, output);
      prune(later[0]);
      const bool is_taken = early_axes_ == step_.reduced();
      if (is_taken) finish_rows(combining, later);
      if (is_taken || later[0].outputs.empty()) later.erase(later.begin());
    }
    add_(std::move(combining));
    for (Step& step : later) add_(std::move(step));
  }

 private:
  /// Repeats each row's values along the swept axis, so that it can merge with its neighbour into a long one.
  void widen_row_inputs() {
    for (Access& input : partial_.inputs) {
      if (input.buffer == Access::no_buffer || replaced(input.strides, step_.reduced(), 0) != input.strides) continue;
      const Access wide = per_row(input.dtype, row_shape_);
      schedule_.store_into(ops::Field::load(input, row_shape_), wide);
      input = wide;
    }
  }

  int sum_beside(int spread) {
    return reduce(Reducer::sum, partial_.formula.at(partial_.formula.nodes[spread].args[0])).id;
  }
  size_t index_of(int id) const {
    return std::ranges::find(partial_.formula.results, id) - partial_.formula.results.begin();
  }

  Access per_row(DType type, const Dims& shape) {
    Access access = schedule_.temporary(type, shape, identity_order(shape.size()));
    access.strides = broadcast_strides(shape, access.strides, shape);
    return access;
  }

  void add_partial(int id) {
    if (index_of(id) < partial_.formula.results.size()) return;
    partial_.formula.results.push_back(id);
    partial_.outputs.push_back(per_row(partial_.formula.nodes[id].type, chunked_shape_));
    totals_.push_back(per_row(partial_.formula.nodes[id].type, row_shape_));
  }

  void add_partial_steps() {
    const int64_t whole = step_.extents[axis_] / chunk_;
    for (const auto& [first, count, length] :
         {std::array{int64_t{0}, whole, chunk_}, {whole, chunks_ - whole, step_.extents[axis_] % chunk_}}) {
      if (count == 0) continue;
      // The chunks are a new axis, just outside the one that they cut.
      Step part = partial_;
      part.extents[axis_] = length;
      part.extents.insert(axis_, count);
      part.nest = ops::Loops{early_axes_ << 1};
      for (Access& input : part.inputs) {
        input.strides.insert(axis_, input.strides[axis_] * (interleaves_ ? 1 : chunk_));
        if (interleaves_) input.strides[axis_ + 1] *= chunks_;
        ops::slice_access(input, axis_, first);
      }
      for (Access& output : part.outputs) {
        output.strides.insert(axis_ + 1, 0);
        ops::slice_access(output, axis_, first);
      }
      prune(part);
      add_(std::move(part));
    }
  }

  Step combining_step() {
    ops::FieldBuilder builder(chunked_shape_);
    const int64_t length = element_count(step_.extents) / element_count(row_shape_),
                  inside = length / step_.extents[axis_];
    const int64_t whole_length = element_count(without(step_.extents, ~step_.reduced()));
    std::vector<int> results;
    for (size_t i = 0; i < totals_.size(); ++i) {
      const int id = partial_.formula.results[i];
      const auto reducer = static_cast<Reducer>(partial_.formula.nodes[id].bits);
      Expr part = builder.load(partial_.outputs[i]);
      if (reducer == Reducer::spread) {
        // About the whole row's mean, a chunk's squares grow by its count times its own mean's squared distance.
        const Expr sum = builder.load(partial_.outputs[index_of(sum_beside(id))]);
        const Expr is_last = equal(builder.position(axis_, s32) + 1, builder.size(chunks_, s32));
        const Expr count = select(is_last, builder.size(length - (chunks_ - 1) * chunk_ * inside, part.type()),
                                  builder.size(chunk_ * inside, part.type()));
        const Expr distance = sum / count - reduce(Reducer::sum, sum) / builder.size(whole_length, part.type());
        part = fma(count * distance, distance, part);
      }
      results.push_back(reduce(reducer == Reducer::spread ? Reducer::sum : reducer, part).id);
    }
    ops::Field field = builder.finish(builder.formula().at(results[0]), totals_[0].dtype);
    field.formula.results = results;
    return {ops::Loops{1U << axis_ | (step_.reduced() & ~early_axes_)},
            chunked_shape_,
            {},
            field.formula,
            field.operands,
            totals_,
            step_.nodes};
  }

  /// The step with those reductions as loads.
  Step rest_of_step() {
    Step rest{step_.nest, step_.extents, {}, {}, {}, step_.outputs, step_.nodes};
    for (Expr result :
         import_formula(rest.formula, rest.inputs, step_.formula, partial_.inputs, [&](int id, const expr::Node&node) {
           return index_of(id) < totals_.size()
                      ? rest.formula.load(operand_number(rest.inputs, totals_[index_of(id)]), node.type)
                      : Expr{};
         }))
      rest.formula.results.push_back(result.id);
    prune(rest);
    return rest;
  }

  /// Gives an output a map of its own or, if it has a value for each row, a place in the first map.
  void add_map(std::vector<Step>& maps, const Step& rest, size_t output) {
    const int result = rest.formula.results[output];
    if (rest.outputs[output].strides[axis_] == 0) {
      maps[0].formula.results.push_back(result);
      return maps[0].outputs.push_back(rest.outputs[output]);
    }
    Step map{ops::Loops{}, step_.extents, {}, rest.formula, rest.inputs, {rest.outputs[output]}, step_.nodes};
    map.formula.results = {result};
    if (early_axes_ == step_.reduced()) {
      compute_row_values_once(map, maps[0]);
    } else {
      Step wide{ops::Loops{}, row_shape_, {}, map.formula, map.inputs, {}, step_.nodes};
      wide.formula.results.clear();
      compute_row_values_once(map, wide);
      prune(wide);
      if (!wide.outputs.empty()) maps.push_back(std::move(wide));
    }
    maps.push_back(std::move(map));
  }

  /// The combining step takes on the first map, and keeps only the totals that the others read.
  static void finish_rows(Step& combining, const std::vector<Step>& maps) {
    const std::vector<Access> totals = std::exchange(combining.outputs, maps[0].outputs);
    const std::vector<int> sums = std::exchange(combining.formula.results, {});
    const auto total = [&](int, const expr::Node& node) {
      const auto found = node.op == Op::load ? std::ranges::find(totals, maps[0].inputs[node.bits]) : totals.end();
      return found == totals.end() ? Expr{} : combining.formula.at(sums[found - totals.begin()]);
    };
    for (const Expr result :
         import_formula(combining.formula, combining.inputs, maps[0].formula, maps[0].inputs, total))
      combining.formula.results.push_back(result.id);
    for (size_t i = 0; i < totals.size(); ++i)
      if (std::any_of(maps.begin() + 1, maps.end(),
                      [&](const Step& map) { return std::ranges::count(map.inputs, totals[i]); }))
        combining.outputs.push_back(totals[i]), combining.formula.results.push_back(sums[i]);
    prune(combining);
  }

  /// Moves what is the same all along a row, such as a norm's square root, into a small step with the same nodes.
  void compute_row_values_once(Step& map, Step& small) {
    const std::vector<expr::Node>& nodes = map.formula.nodes;
    const std::vector<bool> needed = map.formula.needed_nodes();
    std::vector<bool> varies(nodes.size()), meets_elements(nodes.size());
    for (size_t id = 0; id < nodes.size(); ++id) {
      const expr::Node& node = nodes[id];
      if (node.has_operand())
        varies[id] = replaced(map.inputs[node.bits].strides, early_axes_, 0) != map.inputs[node.bits].strides;
      for (int i = 0; i < node.arity(); ++i) varies[id] = varies[id] || varies[node.args[i]];
      for (int i = 0; i < node.arity() && varies[id] && needed[id]; ++i) meets_elements[node.args[i]] = true;
    }
    Step large{map.nest, map.extents, {}, {}, {}, map.outputs, map.nodes};
    large.formula.results = {
        import_formula(large.formula, large.inputs, map.formula, map.inputs,
                       [&](int id, const expr::Node& node) {
                         if (varies[id] || !meets_elements[id] || node.op < Op::add) return Expr{};
                         small.formula.results.push_back(id);
                         return large.formula.load(
                             operand_number(large.inputs, small.outputs.emplace_back(per_row(node.type, row_shape_))),
                             node.type);
                       })[0]
            .id};
    prune(large);
    map = std::move(large);
  }

  ops::Schedule& schedule_;
  const Step& step_;
  const AddStep& add_;
  AxisSet early_axes_;  ///< Those that the partial steps reduce.
  int axis_;

  bool interleaves_;
  int64_t chunk_, chunks_;
  Dims row_shape_, chunked_shape_;
  Step partial_;
  std::vector<Access> totals_;
};

}  // namespace

bool is_combining(const Step& step) {
  return step.outputs[0].strides[std::countr_zero(step.reduced())] == 0 && step.outputs[0].strides.back() != 0;
}

void split_reduction(ops::Schedule& schedule, const Step& step, const Split& split, const AddStep& add) {
  Splitter(schedule, step, split, add).run();
}

}  // namespace kiln::graph
