#include "cpu/kernels/emit.hpp"

#include "base/errors.hpp"

namespace kiln::cpu {

using expr::Op;

namespace {

constexpr size_t kernel_cache_bytes = 64 << 20;

Reg lane_stride_of(Builder& builder, const Place& place) {
  return place.lane_stride_bytes ? place.lane_stride_bytes : builder.scalar(place.lane_stride * size_of(place.dtype));
}

std::vector<ops::Access> stream_operands(const ops::Step& step) {
  std::vector<ops::Access> operands(step.inputs.begin() + 1, step.inputs.end());
  operands.push_back(step.outputs[0]);
  return operands;
}

bool is_contiguous(const Place& place) {
  return (place.lane_stride == 1 && !place.lane_stride_bytes) || place.lanes == 1;
}

}  // namespace

Reg load(Builder& builder, const Place& place) {
  if (place.lane_stride == 0) return builder.broadcast(place.dtype, place.address);
  if (is_contiguous(place)) return builder.load(place.dtype, place.address, place.lanes);
  return builder.load_strided(place.dtype, place.address, lane_stride_of(builder, place), place.lanes);
}

void store(Builder& builder, const Place& place, Reg value, bool past_caches) {
  if (past_caches && place.lanes == machine().lanes()) return builder.store_streaming(place.address, value);
  if (place.lane_stride == 0) return builder.store(place.dtype, place.address, value, 1);
  if (is_contiguous(place)) return builder.store(place.dtype, place.address, value, place.lanes);
  builder.store_strided(place.dtype, place.address, lane_stride_of(builder, place), value, place.lanes);
}

Reg keep_lanes(Builder& builder, DType type, Reg value, int first, int end, Reg otherwise) {
  std::vector<uint64_t> kept(end, 0xffffffff);
  std::fill_n(kept.begin(), first, 0);
  return builder.op(Op::select, type, builder.constant_lanes(s32, kept), value, otherwise);
}

Reg fold_lanes(Builder& builder, DType type, Reg x, Reg y, int distance) {
  std::vector<uint64_t> is_set;
  std::vector<int> partners;
  for (int lane = 0; lane < machine().lanes(size_of(type)); ++lane) {
    is_set.push_back(lane & distance ? 0xffffffff : 0);
    partners.push_back(lane ^ distance);
  }
  const auto choose = [&](Reg set, Reg clear) {
    return set == clear ? set : builder.op(Op::select, type, builder.constant_lanes(s32, is_set), set, clear);
  };
  const Reg own = choose(y, x);
  return builder.op(Op::add, type, own, builder.shuffle(choose(x, y), partners));
}

void emit_node(Builder& builder, const expr::Formula& formula, int id, std::span<NodeValues> slots, const Leaf& leaf) {
  if (slots[0][id]) return;
  const expr::Node& node = formula.nodes[id];
  if (node.op != Op::reduce) {
    // The deepest argument goes first, so that fewer values wait in registers. Later nodes are usually deeper.
    std::array<int16_t, 3> args = node.args;
    std::ranges::sort(args, std::greater());
    for (int arg : args)
      if (arg >= 0) emit_node(builder, formula, arg, slots, leaf);
  }
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    NodeValues& values = slots[slot];
    const auto arg = [&](int which) { return node.args[which] < 0 ? Reg{} : values[node.args[which]]; };
    if (node.op == Op::constant)
      values[id] = builder.constant(node.type, node.bits);
    else if (node.has_operand() || node.op == Op::reduce)
      values[id] = leaf(id, slot);
    else
      values[id] = builder.op(node.op, node.type, arg(0), arg(1), arg(2), node.bits);
  }
}

Accumulator::Accumulator(Builder& builder, expr::Reducer reducer, DType type) : builder_(builder) {
  const expr::Expr state = formula_.load(0, type), x = formula_.load(1, type);
  formula_.results = {combine(reducer, state, x).id};
  identity_ = builder.constant(type, expr::identity(reducer, formula_, type).node().bits);
}

Reg Accumulator::combined(Reg state, Reg x) const {
  NodeValues values(formula_.nodes.size());
  values[0] = state, values[1] = x;
  emit_node(builder_, formula_, formula_.results[0], {&values, 1}, {});
  return values[formula_.results[0]];
}

void Accumulator::add(Reg variable, Reg x) const {
  const expr::Node& last = formula_.nodes[formula_.results[0]];
  if (last.op == Op::select && last.type == f32) {
    // An extreme that keeps NaNs. A true boolean has a NaN's bits, and setting them is cheaper than selecting.
    const Reg is_nan = builder_.op(Op::not_equal, boolean, x, x);
    builder_.update(variable, formula_.nodes[last.args[2]].op, x, variable);
    return builder_.update(variable, Op::bit_or, variable, builder_.op(Op::bitcast, f32, is_nan));
  }
  NodeValues values(formula_.nodes.size());
  values[0] = variable, values[1] = x;
  for (int i = 0; i < last.arity(); ++i) emit_node(builder_, formula_, last.args[i], {&values, 1}, {});
  builder_.update(variable, last.op, values[last.args[0]], values[last.args[1]],
                  last.arity() == 3 ? values[last.args[2]] : Reg{});
}

Reg Accumulator::across_lanes(Reg value, int lanes) const {
  std::vector<int> pattern(lanes);
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    for (int lane = 0; lane < lanes; ++lane) pattern[lane] = lane ^ distance;
    value = combined(value, builder_.shuffle(value, pattern));
  }
  return value;
}

Epilogue Epilogue::plain(const Stream& output, DType sum_type) {
  Epilogue epilogue{{}, {output}};
  epilogue.formula.results = {epilogue.formula.load(0, sum_type).id};
  return epilogue;
}

Epilogue Epilogue::adding(const Stream& sums) {
  Epilogue epilogue{{}, {sums, sums}};
  epilogue.formula.results = {(epilogue.formula.load(0, sums.dtype) + epilogue.formula.load(1, sums.dtype)).id};
  return epilogue;
}

Dims in_bytes(Dims strides, DType dtype) {
  for (int64_t& stride : strides) stride *= size_of(dtype);
  return strides;
}

std::vector<Dims> stream_steps(const ops::Step& step) {
  std::vector<Dims> steps;
  for (const ops::Access& operand : stream_operands(step)) steps.push_back(in_bytes(operand.strides, operand.dtype));
  return steps;
}

Epilogue Epilogue::of(const ops::Step& step, int row_axis, int lane_axis) {
  Epilogue epilogue{step.formula};
  for (const ops::Access& operand : stream_operands(step)) {
    const auto stride = [&](int axis) { return axis < 0 || step.extents[axis] == 1 ? 0 : operand.strides[axis]; };
    epilogue.streams.push_back({operand.dtype, stride(row_axis), stride(lane_axis)});
  }
  return epilogue;
}

void Epilogue::emit(Builder& builder, std::span<const Reg> addresses, std::span<const Slot> slots) const {
  const size_t group = formula.cost() > 6 ? 4 : 1;
  for (size_t first = 0; first < slots.size(); first += group) {
    const std::span<const Slot> some = slots.subspan(first, std::min(group, slots.size() - first));
    const auto place = [&](size_t index, int slot) {
      const Stream& stream = streams[index];
      const int64_t offset = some[slot].row * stream.row_bytes() + some[slot].first_lane * stream.lane_bytes();
      return Place{stream.dtype, {addresses[index], offset}, some[slot].lanes, stream.lane_stride};
    };
    std::vector<NodeValues> values(some.size(), NodeValues(formula.nodes.size()));
    emit_node(builder, formula, formula.results[0], values, [&](int id, int slot) {
      const uint64_t operand = formula.nodes[id].bits;
      return operand == 0 ? some[slot].value : load(builder, place(operand - 1, slot));
    });
    for (int slot = 0; slot < std::ssize(some); ++slot)
      store(builder, place(streams.size() - 1, slot), values[slot][formula.results[0]], bypasses_cache);
  }
}

void Epilogue::emit_rows(Builder& builder, std::span<const Reg> addresses, const Place& results, int64_t pitch,
                         int rows, int columns) const {
  std::vector<Reg> at;
  for (size_t i = 0; i < streams.size(); ++i)
    at.push_back(streams[i].row_stride ? builder.variable(addresses[i]) : addresses[i]);
  const Reg row = builder.variable(results.address.base);
  builder.loop(builder.scalar(rows), [&] {
    std::vector<Slot> slots;
    for (int64_t first = 0; first < columns; first += results.lanes)
      slots.push_back({builder.load(results.dtype, {row, first * size_of(results.dtype)}, results.lanes), 0, first,
                       std::min(results.lanes, columns - static_cast<int>(first))});
    emit(builder, at, slots);
    builder.advance(row, pitch);
    for (size_t i = 0; i < at.size(); ++i)
      if (streams[i].row_stride) builder.advance(at[i], streams[i].row_bytes());
  });
}

Key& operator<<(Key& key, const expr::Formula& formula) {
  key << std::ssize(formula.nodes) << std::ssize(formula.results);
  for (const expr::Node& node : formula.nodes) {
    int64_t word = static_cast<int64_t>(node.op) << 8 | static_cast<int64_t>(node.type);
    for (int16_t arg : node.args) word = word << 16 | static_cast<uint16_t>(arg);
    key << word << static_cast<int64_t>(node.bits);
  }
  for (int id : formula.results) key << id;
  return key;
}

Key& operator<<(Key& key, const Epilogue& epilogue) {
  key << epilogue.formula << epilogue.bypasses_cache << std::ssize(epilogue.streams);
  for (const Stream& stream : epilogue.streams)
    key << static_cast<int64_t>(stream.dtype) << stream.row_stride << stream.lane_stride;
  return key;
}

KernelPointer cached_kernel(std::string_view name, Key& key, const std::function<void(Builder&)>& generate) {
  static auto* const cache = new Cache<Kernel>(kernel_cache_bytes);  // Never destroyed: threads may outlive main.
  key << static_cast<int64_t>(std::hash<std::string_view>()(name));
  return cache->get(key, [&] {
    Builder builder;
    generate(builder);
    return std::make_shared<const Kernel>(std::move(builder).finish(), name);
  });
}

}  // namespace kiln::cpu
