#include "cpu/kernels/key_split.hpp"

#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/split.hpp"
#include "expr/math.hpp"

namespace kiln::cpu {
namespace {

using expr::Expr;
using expr::Reducer;
using ops::Access;
using ops::Step;

constexpr int64_t enough_tasks = 64, keys_a_unit = 256, queries_a_task = 48;

/// `count` parts of `length` keys each, from key `first` on, as a new first axis. A cache is cut only as it runs.
Step over_parts(Step step, int64_t first, int64_t count, int64_t length) {
  const int last = step.extents.size() - 1;
  step.extents.insert(0, count);
  step.inputs[0].strides.insert(0, 0);
  for (size_t i = 0; i < step.sources.size(); ++i) {
    ops::Source& source = step.sources[i];
    const int key_axis = i < 3 ? last - 1 : last;
    const bool is_cut = i > 0 && !step.as<ops::Attention>()->cached;
    if (is_cut) {
      ops::slice_access(source, key_axis, first);
      source.shape[key_axis] = length;
    }
    source.strides.insert(0, is_cut ? source.strides[key_axis] * length : 0);
    source.shape.insert(0, count);
  }
  return step;
}

}  // namespace

void add_attention(ops::Schedule& schedule, Step step) {
  const int rank = step.extents.size();
  const ops::Source& k = step.sources[1];
  const int64_t keys = k.shape[rank - 2], queries = step.extents[rank - 2];
  int64_t tasks = ceil_div(queries, queries_a_task);
  for (int axis = 0; axis < rank - 2; ++axis) tasks *= queries == 1 && k.strides[axis] == 0 ? 1 : step.extents[axis];
  // A cache is seldom full, and its empty parts cost time too.
  const bool cached = step.as<ops::Attention>()->cached;
  const int64_t wanted = queries < queries_a_task && !cached ? enough_tasks : enough_tasks / 4;
  const int64_t parts = ceil_div(keys, round_up(ceil_div(keys, ceil_div(wanted, tasks)), keys_a_unit));
  if (parts == 1 || step.as<ops::Attention>()->causal || step.as<ops::Attention>()->is_windowed() ||
      step.outputs.size() > 1 || rank == max_rank)
    return schedule.add(std::move(step));

  const Dims shape = joined({parts}, step.extents), per_query = replaced(shape, 1U << rank, 1);
  std::vector<Access> partial = {schedule.temporary(f32, shape, identity_order(rank + 1))};
  for (int statistic = 0; statistic < 2; ++statistic)
    partial.emplace_back(schedule.temporary(f32, per_query, identity_order(rank + 1))).strides.back() = 0;
  // Equal parts make one step. Only a remainder needs another.
  const int64_t even_length = keys / parts, whole = keys % parts && !cached ? parts - 1 : parts;
  for (const auto& [first, count, size] :
       {std::array{int64_t{0}, whole, even_length}, {whole, parts - whole, keys - whole * even_length}}) {
    if (count == 0) continue;
    Step part = over_parts(step, first * even_length, count, size);
    part.outputs = partial;
    for (Access& output : part.outputs) ops::slice_access(output, 0, first);
    schedule.add(std::move(part));
  }

  ops::FieldBuilder builder(shape);
  const Expr maximum = builder.load(partial[1]),
             share = exp_of_nonpositive(maximum - origin_for(reduce(Reducer::fast_max, maximum)));
  const Expr total = reduce(Reducer::sum, share * builder.load(partial[2])),
             sum = reduce(Reducer::sum, share * builder.load(partial[0]));
  const ops::Field result = builder.finish(normalized(sum, normalizer(total, step.as<ops::Attention>()->zeros)), f32);
  step.outputs[0].strides.insert(0, 0);
  add_loops(schedule, {ops::Loops{1U}, shape, {}, result.formula, result.operands, step.outputs, step.nodes});
}

}  // namespace kiln::cpu
