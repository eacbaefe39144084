#include "cpu/kernels/loops_kernel.hpp"

#include <map>
#include <numeric>

#include "base/memory.hpp"

namespace kiln::cpu {
namespace {

using expr::Expr;
using expr::Op;
using expr::Reducer;
using Spec = LoopsKernelSpec;
using Lanes = Spec::Lanes;
using Pointers = std::vector<Reg>;

constexpr int least_stashed_cost = 5;
constexpr int64_t prefetch_distance = 768;
constexpr uint64_t row_length_operand = ~uint64_t{0};

/// A formula with no spreads, and the reductions that are needed only where a boolean node is false.
struct Expanded {
  expr::Formula formula;
  std::map<int, int> unless;
};

/// A spread comes from one pass's sums of x and its square. Where those cancel by more than four bits, a second pass
/// sums the squares about the mean.
Expanded with_spreads_expanded(const expr::Formula& original) {
  Expanded expanded;
  expr::Formula& formula = expanded.formula;
  const auto expand = [&](int, const expr::Node& node) {
    if (node.op != Op::reduce || static_cast<Reducer>(node.bits) != Reducer::spread) return formula.add(node);
    const Expr x = formula.at(node.args[0]), sum = reduce(Reducer::sum, x), squares = reduce(Reducer::sum, x * x);
    const Expr mean =
        sum / convert(formula.add({.op = Op::position, .type = s32, .bits = row_length_operand}), x.type());
    const Expr quick = squares - sum * mean, is_accurate = squares <= quick * 16;
    const Expr careful = reduce(Reducer::sum, (x - mean) * (x - mean));
    expanded.unless[careful.id] = is_accurate.id;
    return select(is_accurate, quick, careful);
  };
  for (Expr result : formula.import(original, expand)) formula.results.push_back(result.id);
  return expanded;
}

/// One vector of a block: its place along the sweep, its row in a group, and how many of its lanes are elements.
struct Slot {
  int vector, row, lanes;
};
using Slots = std::span<const Slot>;

class Generator {
 public:
  Generator(Builder& builder, const Spec& spec)
      : b_(builder),
        spec_(spec),
        expanded_(with_spreads_expanded(spec.formula)),
        formula_(expanded_.formula),
        nodes_(formula_.nodes),
        lanes_(spec.lanes()),
        inputs_(spec.operands.size() - formula_.results.size()),
        depths_(formula_.reduction_depths()),
        varies_in_row_(nodes_.size()),
        varies_by_lane_(nodes_.size()) {
    for (int id = 0; id < std::ssize(nodes_); ++id) {
      const expr::Node& node = nodes_[id];
      if (node.has_operand() && node.bits != row_length_operand) {
        varies_in_row_[id] = spec.operands[node.bits].varies_in_row;
        varies_by_lane_[id] = spec.operands[node.bits].lanes != Lanes::same;
      }
      for (int i = 0; i < node.arity(); ++i) {
        varies_in_row_[id] = node.op != Op::reduce && (varies_in_row_[id] || varies_in_row_[node.args[i]]);
        varies_by_lane_[id] =
            node.op == Op::reduce ? !spec.along : varies_by_lane_[id] || varies_by_lane_[node.args[i]];
      }
    }
    plan_passes();
  }

  void run() {
    Pointers pointers;
    for (size_t operand = 0; operand < spec_.operands.size(); ++operand)
      pointers.push_back(b_.variable(argument(operand, Spec::address)));
    b_.loop(b_.argument(Spec::rows), [&] {
      std::vector<NodeValues> row(spec_.along ? spec_.row_group : 1, NodeValues(nodes_.size()));
      const Slot one_element{0, 0, 1};
      if (spec_.along) {
        std::vector<Slot> rows;
        for (int i = 0; i < spec_.row_group; ++i) rows.push_back({0, i, 1});
        run_passes(pointers, rows, row);
      } else {
        if (spec_.row_group == 1)
          for (int id = 0; id < std::ssize(nodes_); ++id)
            if (!varies_by_lane_[id] && !varies_in_row_[id] && depths_[id] == 0)
              emit(id, pointers, {&one_element, 1}, row);
        for (int id = 0; id < std::ssize(nodes_) && formula_.has(Op::load_at); ++id)
          if (row[0][id] && is_integer(nodes_[id].type))
            row_scalars_[id] = as_scalar(id, pointers, one_element, row[0]);
        for (int id = 0; id < std::ssize(nodes_); ++id)
          if (const expr::Node& node = nodes_[id]; node.op == Op::load_at && row[0][node.args[0]])
            row_offsets_[id] = offset_bytes(node, pointers, one_element, row[0]);
        sweep(pointers, [&](const Pointers& at, Slots slots) {
          std::vector<NodeValues> values(slots.size(), row[0]);
          if (passes_.empty() && spec_.row_group == 1) prefetch(at, slots, 0);
          run_passes(at, slots, values);
        });
      }
      for (size_t operand = 0; operand < pointers.size(); ++operand)
        b_.advance(pointers[operand], argument(operand, Spec::group_step));
    });
  }

 private:
  struct Pass {
    std::vector<int> reductions;  ///< Nodes.
    std::vector<size_t> outputs;  ///< Those that have a value for each element.
  };

  Reg argument(size_t operand, int which) { return b_.argument(spec_.argument(operand, which)); }
  Reg times(Reg scalar, int64_t factor) {
    return factor == 1 ? scalar : b_.scalar_op(Op::mul, scalar, b_.scalar(factor));
  }
  Reducer reducer_of(int id) const { return static_cast<Reducer>(nodes_[id].bits); }

  void plan_passes() {
    const auto pass = [&](int index) -> Pass& {
      passes_.resize(std::max<size_t>(passes_.size(), index + 1));
      return passes_[index];
    };
    for (int id = 0; id < std::ssize(nodes_); ++id)
      if (nodes_[id].op == Op::reduce) pass(depths_[id] - 1).reductions.push_back(id);
    for (size_t output = 0; output < formula_.results.size(); ++output)
      if (spec_.operands[inputs_ + output].varies_in_row)
        pass(depths_[formula_.results[output]]).outputs.push_back(output);

    // The costliest value that two passes need is kept in scratch.
    int most = least_stashed_cost - 1;
    for (size_t first = 0; first < passes_.size() && spec_.may_stash; ++first)
      for (size_t second = first + 1; second < passes_.size(); ++second) {
        if (is_optional(passes_[first]) || is_optional(passes_[second])) continue;
        const std::vector<bool> early = varying_needs(roots_of(passes_[first])),
                                late = varying_needs(roots_of(passes_[second]));
        for (int id = 0; id < std::ssize(nodes_); ++id) {
          if (!early[id] || !late[id] || nodes_[id].type == boolean) continue;
          const auto cost = static_cast<int>(std::ranges::count(varying_needs({id}), true));
          if (cost > most) most = cost, stashed_ = id, stashing_pass_ = first;
        }
      }
  }

  bool is_optional(const Pass& pass) const {
    return pass.outputs.empty() &&
           std::ranges::all_of(pass.reductions, [&](int id) { return expanded_.unless.contains(id); });
  }

  /// A scalar that is 1 if any lane of any slot needs an optional pass.
  Reg is_needed(const Pass& pass, const Pointers& pointers, Slots slots, std::span<NodeValues> values) {
    const Accumulator all(b_, Reducer::min, boolean);
    Reg unneeded;
    for (int id : pass.reductions) {
      const int condition = expanded_.unless.at(id);
      emit(condition, pointers, slots, values);
      for (size_t slot = 0; slot < slots.size(); ++slot) {
        Reg lanes = values[slot][condition];
        if (!spec_.along && slots[slot].lanes < lanes_)
          lanes = keep_lanes(b_, boolean, lanes, 0, slots[slot].lanes, all.identity());
        unneeded = unneeded ? all.combined(unneeded, lanes) : lanes;
      }
    }
    return b_.offset(b_.first_lane(spec_.along ? unneeded : all.across_lanes(unneeded, lanes_)), 1);  // True is -1.
  }

  std::vector<int> roots_of(const Pass& pass) const {
    std::vector<int> roots;
    for (int id : pass.reductions) roots.push_back(nodes_[id].args[0]);
    for (size_t output : pass.outputs) roots.push_back(formula_.results[output]);
    return roots;
  }

  /// The nodes that have to be computed for each element to get the roots.
  std::vector<bool> varying_needs(const std::vector<int>& roots) const {
    std::vector<bool> needed(nodes_.size());
    for (int id : roots) needed[id] = varies_in_row_[id];
    for (size_t id = nodes_.size(); id-- > 0;)
      for (int i = 0; i < nodes_[id].arity() && needed[id]; ++i)
        needed[nodes_[id].args[i]] = varies_in_row_[nodes_[id].args[i]];
    return needed;
  }

  /// base + count * step. Blocks address up to 16 such places from few registers.
  Address stepped(Address base, Reg step, int64_t count) {
    const auto remembered = [&](Op op, Reg a, Reg b) {
      const auto found = std::ranges::find_if(
          scalars_, [&](const auto& known) { return known.op == op && known.a == a && known.b == b; });
      return found != scalars_.end() ? found->result
                                     : scalars_.emplace_back(KnownScalar{op, a, b, b_.scalar_op(op, a, b)}).result;
    };
    const auto multiple = [&](int64_t factor) {
      return factor == 1 ? step : remembered(Op::mul, step, b_.scalar(factor));
    };
    if (base.index) base = {remembered(Op::add, base.base, base.index), base.offset};
    if (count >= 4) base.base = remembered(Op::add, base.base, multiple(count / 4 * 4));
    if (count % 4) base.index = multiple(count % 4);
    return base;
  }

  Place place_of(size_t operand, const Pointers& pointers, const Slot& slot) {
    const DType dtype = spec_.operands[operand].dtype;
    const Lanes lanes = spec_.operands[operand].lanes;
    const Address row = stepped({pointers[operand]}, argument(operand, Spec::row_step),
                                spec_.operands[operand].varies_by_row ? slot.row : 0);
    if (lanes == Lanes::same) return {dtype, row, slot.lanes, 0};
    if (lanes == Lanes::contiguous) return {dtype, row + int64_t{slot.vector} * lanes_ * size_of(dtype), slot.lanes};
    const Reg step = argument(operand, Spec::lane_step);
    return {dtype, stepped(row, step, int64_t{slot.vector} * lanes_), slot.lanes, 1, step};
  }

  /// The lanes' distances from the first, in elements.
  Reg lane_offsets(size_t operand, DType type) {
    std::vector<uint64_t> counting(lanes_);
    std::iota(counting.begin(), counting.end(), 0);
    const Reg lanes = b_.constant_lanes(type, counting);
    if (spec_.operands[operand].lanes == Lanes::contiguous) return lanes;
    const Reg step = b_.splat(type, argument(operand, Spec::lane_step));
    return b_.op(Op::mul, type, lanes,
                 b_.op(Op::shift_right_signed, type, step, {}, {},
                       std::countr_zero<unsigned>(size_of(spec_.operands[operand].dtype))));
  }

  Reg flattened(const Address& at) {
    return b_.offset(at.index ? b_.scalar_op(Op::add, at.base, at.index) : at.base, at.offset);
  }

  Reg position(const expr::Node& node, const Place& place) {
    const Reg first = b_.splat(node.type, flattened(place.address));
    return place.lane_stride == 0 ? first : b_.op(Op::add, node.type, first, lane_offsets(node.bits, node.type));
  }

  /// An integer that is the same in all lanes. Sums of loads stay out of vectors, from which the way back is slow.
  Reg as_scalar(int id, const Pointers& pointers, const Slot& slot, const NodeValues& values) {
    if (row_scalars_.contains(id)) return row_scalars_[id];
    const expr::Node& node = nodes_[id];
    if (node.op == Op::add && values[node.args[0]] && values[node.args[1]]) {
      const Reg first = as_scalar(node.args[0], pointers, slot, values);
      return b_.scalar_op(Op::add, first, as_scalar(node.args[1], pointers, slot, values));
    }
    if (node.op == Op::load && spec_.operands[node.bits].dtype == node.type)
      return b_.load_scalar(place_of(node.bits, pointers, slot).address, node.type);
    return b_.first_lane(values[id]);
  }

  Reg offset_bytes(const expr::Node& node, const Pointers& pointers, const Slot& slot, const NodeValues& values) {
    return times(as_scalar(node.args[0], pointers, slot, values), size_of(spec_.operands[node.bits].dtype));
  }

  Reg load_at(int id, const Pointers& pointers, const Slot& slot, Place place, const NodeValues& values) {
    const expr::Node& node = nodes_[id];
    Reg offsets = values[node.args[0]];
    if (!varies_by_lane_[node.args[0]]) {
      const Reg bytes = row_offsets_.contains(id) ? row_offsets_[id] : offset_bytes(node, pointers, slot, values);
      place.address.index = place.address.index ? b_.scalar_op(Op::add, place.address.index, bytes) : bytes;
      return load(b_, place);
    }
    const DType type = nodes_[node.args[0]].type;
    if (node.arity() == 2 && formula_.width() == float_bytes && place.lane_stride == 0) {
      const expr::Node& offset = nodes_[node.args[0]];
      const int table = offset.op == Op::sub ? offset.args[0] : node.args[0];
      const int shared = offset.op == Op::sub ? offset.args[1] : -1;
      if (nodes_[table].op == Op::load && spec_.operands[nodes_[table].bits].lanes == Lanes::contiguous &&
          (shared < 0 || !varies_by_lane_[shared])) {
        const Reg first = b_.scalar_op(Op::min, as_scalar(table, pointers, slot, values),
                                       b_.offset(as_scalar(node.args[1], pointers, slot, values), -lanes_));
        const Reg start = shared < 0 ? first : b_.scalar_op(Op::sub, first, as_scalar(shared, pointers, slot, values));
        const Address run{flattened(place.address), 0, start, static_cast<uint8_t>(size_of(place.dtype))};
        return b_.permute(b_.load(place.dtype, run, lanes_), b_.op(Op::sub, s32, values[table], b_.splat(s32, first)));
      }
    }
    if (place.lane_stride != 0) offsets = b_.op(Op::add, type, offsets, lane_offsets(node.bits, type));
    return b_.gather(place.dtype, place.address, offsets, place.lanes);
  }

  void emit(int root, const Pointers& pointers, Slots slots, std::span<NodeValues> values) {
    std::vector<Reg> columns;
    emit_node(b_, formula_, root, values, [&](int id, int index) {
      const expr::Node& node = nodes_[id];
      if (node.bits == row_length_operand) return b_.splat(node.type, b_.argument(Spec::row_length));
      const Slot& slot = slots[index];
      if (node.op == Op::load && spec_.operands[node.bits].lanes == Lanes::transposed) {
        if (index == 0) columns = load_transposed(node.bits, pointers, slots);
        return columns[index];
      }
      const Place place = place_of(node.bits, pointers, slot);
      if (node.op == Op::load) return load(b_, place);
      return node.op == Op::position ? position(node, place) : load_at(id, pointers, slot, place, values[index]);
    });
  }

  /// The slots are adjacent rows of one vector, and the operand is contiguous from row to row.
  std::vector<Reg> load_transposed(size_t operand, const Pointers& pointers, Slots slots) {
    const DType dtype = spec_.operands[operand].dtype;
    std::vector<Address> addresses;
    for (int lane = 0; lane < slots[0].lanes; ++lane)
      addresses.push_back(stepped({pointers[operand], int64_t{slots[0].row} * size_of(dtype)},
                                  argument(operand, Spec::lane_step), slots[0].vector * lanes_ + lane));
    return b_.load_transposed(dtype, addresses, static_cast<int>(slots.size()));
  }

  /// Scalars computed inside a loop or a branch don't outlive it.
  template <class Body>
  void loop(Reg count, const Body& body) {
    const size_t known = scalars_.size();
    b_.loop(count, body);
    scalars_.resize(known);
  }

  template <class Body>
  void when(Reg condition, const Body& body) {
    const size_t known = scalars_.size();
    b_.when(condition, body);
    scalars_.resize(known);
  }

  /// Calls `body(pointers, slots)` for each block of the swept axis, and `after_stretch()` now and then.
  void sweep(const Pointers& start, const std::function<void(const Pointers&, Slots)>& body,
             const std::function<void()>& after_stretch = {}) {
    const auto run_block = [&](const Pointers& pointers, int whole, int tail) {
      std::vector<Slot> slots;
      for (int first_row = 0; first_row < spec_.row_group; first_row += lanes_)
        for (int vector = 0; vector < whole + (tail > 0); ++vector) {
          for (int row = first_row; row < std::min(first_row + lanes_, spec_.row_group); ++row)
            slots.push_back({vector, row, vector < whole ? lanes_ : tail});
          if (spec_.row_group == 1 && std::ssize(slots) < spec_.unroll && vector + 1 < whole + (tail > 0)) continue;
          const size_t known = scalars_.size();
          body(pointers, slots);
          scalars_.resize(known);
          slots.clear();
        }
    };
    if (spec_.fixed_vectors >= 0) return run_block(start, spec_.fixed_vectors, spec_.tail);

    Pointers pointers = start;
    for (size_t operand = 0; operand < pointers.size(); ++operand)
      if (spec_.operands[operand].lanes != Lanes::same) pointers[operand] = b_.variable(start[operand]);
    const auto run_blocks = [&](Reg count, int vectors) {
      loop(count, [&] {
        run_block(pointers, vectors, 0);
        for (size_t operand = 0; operand < pointers.size(); ++operand) {
          const DType dtype = spec_.operands[operand].dtype;
          const Lanes lanes = spec_.operands[operand].lanes;
          if (lanes == Lanes::contiguous)
            b_.advance(pointers[operand], int64_t{vectors} * lanes_ * size_of(dtype));
          else if (lanes != Lanes::same)
            b_.advance(pointers[operand], times(argument(operand, Spec::lane_step), int64_t{vectors} * lanes_));
        }
      });
    };
    if (after_stretch) {
      const Reg left = b_.variable(b_.argument(Spec::blocks));
      loop(b_.argument(Spec::stretches), [&] {
        run_blocks(b_.scalar_op(Op::min, left, b_.scalar(Spec::blocks_a_stretch)), spec_.unroll);
        b_.advance(left, -Spec::blocks_a_stretch);
        after_stretch();
      });
    } else {
      run_blocks(b_.argument(Spec::blocks), spec_.unroll);
    }
    if (spec_.unroll > 1) run_blocks(b_.argument(Spec::single_vectors), 1);
    if (spec_.tail) b_.when(b_.argument(Spec::has_tail), [&] { run_block(pointers, 0, spec_.tail); });
  }

  void reduced_loops(int level, const Pointers& start, const std::function<void(const Pointers&)>& body) {
    if (level == spec_.reduced_loops) return body(start);
    Pointers pointers = start;
    for (size_t operand = 0; operand < pointers.size(); ++operand)
      if (spec_.operands[operand].varies_in_row) pointers[operand] = b_.variable(start[operand]);
    loop(b_.argument(Spec::first_reduced_extent + level), [&] {
      reduced_loops(level + 1, pointers, body);
      for (size_t operand = 0; operand < pointers.size(); ++operand)
        if (spec_.operands[operand].varies_in_row)
          b_.advance(pointers[operand], argument(operand, Spec::first_reduced_step + level));
    });
  }

  /// Does all the work of a row (along), or of a block of lanes (across).
  void run_passes(const Pointers& pointers, Slots slots, std::span<NodeValues> values) {
    for (size_t pass = 0; pass < passes_.size(); ++pass) {
      const std::vector<int> roots = roots_of(passes_[pass]);
      const std::vector<bool> needed = varying_needs(roots);
      const auto compute_outside = [&](int id) {
        if (!varies_in_row_[id]) emit(id, pointers, slots, values);
      };
      std::ranges::for_each(roots, compute_outside);
      for (int id = 0; id < std::ssize(nodes_); ++id)
        for (int i = 0; i < nodes_[id].arity() && needed[id]; ++i) compute_outside(nodes_[id].args[i]);
      run_pass(pass, pointers, slots, values);
    }
    // Every load comes before any store, since an output may be where an input was.
    for (const bool storing : {false, true})
      for (size_t output = 0; output < formula_.results.size(); ++output) {
        if (spec_.operands[inputs_ + output].varies_in_row) continue;
        if (storing)
          store_output(output, pointers, slots, values);
        else
          emit(formula_.results[output], pointers, slots, values);
      }
  }

  void store_output(size_t output, const Pointers& pointers, Slots slots, std::span<NodeValues> values) {
    emit(formula_.results[output], pointers, slots, values);
    if (uint64_t{spec_.summed_outputs} >> output & 1) return add_to_output(output, pointers, slots, values);
    for (size_t slot = 0; slot < slots.size(); ++slot)
      store(b_, place_of(inputs_ + output, pointers, slots[slot]), values[slot][formula_.results[output]],
            spec_.bypasses_cache && output == 0);
  }

  /// The rows of a group are neighbouring slots, and share a load and a store.
  void add_to_output(size_t output, const Pointers& pointers, Slots slots, std::span<NodeValues> values) {
    const int result = formula_.results[output];
    for (size_t slot = 0; slot < slots.size();) {
      const int vector = slots[slot].vector;
      const Place place = place_of(inputs_ + output, pointers, slots[slot]);
      Reg sum = load(b_, place);
      for (; slot < slots.size() && slots[slot].vector == vector; ++slot)
        sum = b_.op(Op::add, nodes_[result].type, sum, values[slot][result]);
      store(b_, place, sum, false);
    }
  }

  void run_pass(size_t index, const Pointers& start, Slots outer_slots, std::span<NodeValues> outer_values) {
    const Pass& pass = passes_[index];
    const int swept =
        spec_.fixed_vectors < 0 ? spec_.unroll : std::min(spec_.unroll, spec_.fixed_vectors + (spec_.tail > 0));
    // Each slot has its own chain of additions. Those of one row are joined afterwards.
    const bool joins = spec_.along && outer_slots.size() == 1;
    const size_t chains = joins ? swept : outer_slots.size();
    std::vector<Accumulator> accumulators;
    std::vector<std::vector<Reg>> states;
    std::vector<Reg> totals;
    for (int id : pass.reductions) {
      const Accumulator& accumulator = accumulators.emplace_back(b_, reducer_of(id), nodes_[id].type);
      states.emplace_back(chains);
      for (Reg& state : states.back()) state = accumulator.start();
      if (spec_.long_sums) totals.push_back(accumulator.start());
    }
    const auto joined_chains = [&](size_t reduction) {
      std::vector<Reg> parts = states[reduction];
      for (size_t i = 0; i + 1 < parts.size(); i += 2)
        parts.push_back(accumulators[reduction].combined(parts[i], parts[i + 1]));
      return parts.back();
    };
    const auto flush = [&] {
      for (size_t i = 0; i < totals.size(); ++i) {
        accumulators[i].add(totals[i], joined_chains(i));
        for (Reg state : states[i]) b_.assign(state, accumulators[i].identity());
      }
    };

    const Reg stash = stashed_ >= 0 && index >= stashing_pass_ ? b_.variable(b_.argument(Spec::stash)) : Reg{};
    const auto visit = [&](const Pointers& pointers, Slots slots) {
      std::vector<NodeValues> values(outer_values.begin(), outer_values.end());
      values.resize(slots.size(), outer_values[0]);
      if (stash) use_stash(stash, index == stashing_pass_, pointers, slots, values);
      if (spec_.along) prefetch(pointers, slots, index);
      for (size_t i = 0; i < pass.reductions.size(); ++i)
        accumulate(pass.reductions[i], accumulators[i], states[i], pointers, slots, values);
      for (size_t output : pass.outputs) emit(formula_.results[output], pointers, slots, values);
      for (size_t output : pass.outputs) store_output(output, pointers, slots, values);
    };
    const auto finished = [&](size_t reduction, size_t slot) {
      const Reg state = !totals.empty() ? totals[reduction]
                        : joins         ? joined_chains(reduction)
                                        : states[reduction][slot];
      return spec_.along ? accumulators[reduction].across_lanes(state, lanes_) : state;
    };
    const auto run = [&] {
      reduced_loops(0, start, [&](const Pointers& pointers) {
        if (!spec_.along) return visit(pointers, outer_slots);
        sweep(pointers, visit, totals.empty() ? std::function<void()>() : flush);
        flush();
      });
    };
    if (is_optional(pass))
      when(is_needed(pass, start, outer_slots, outer_values), [&] {
        run();
        for (size_t i = 0; i < pass.reductions.size() && spec_.along; ++i)
          for (size_t slot = 0; slot < outer_slots.size(); ++slot) b_.assign(states[i][slot], finished(i, slot));
      });
    else
      run();

    for (size_t i = 0; i < pass.reductions.size(); ++i)
      for (size_t slot = 0; slot < outer_slots.size(); ++slot)
        outer_values[slot][pass.reductions[i]] = is_optional(pass) ? states[i][slot] : finished(i, slot);
  }

  void use_stash(Reg stash, bool writing, const Pointers& pointers, Slots slots, std::span<NodeValues> values) {
    const DType type = nodes_[stashed_].type;
    if (writing) emit(stashed_, pointers, slots, values);
    for (int slot = 0; slot < std::ssize(slots); ++slot) {
      const Address address{stash, int64_t{slot} * machine().vector_bytes};
      if (writing)
        b_.store(type, address, values[slot][stashed_], lanes_);
      else
        values[slot][stashed_] = b_.load(type, address, lanes_);
    }
    b_.advance(stash, std::ssize(slots) * machine().vector_bytes);
  }

  /// Passes over a cached row would leave memory idle, so they ask for the next rows' lines: a pass that is costly
  /// enough to stash its values for all of them, and otherwise each in turn. A lone sweep asks for what lies just
  /// ahead.
  void prefetch(const Pointers& pointers, Slots slots, size_t pass) {
    const auto asks = [&](const Pass& other) {
      return stashed_ >= 0 ? &other == &passes_[stashing_pass_] : !is_optional(other);
    };
    if (!passes_.empty() && !asks(passes_[pass])) return;
    const auto turns = std::max<int64_t>(std::ranges::count_if(passes_, asks), 1);
    const bool is_lone_sweep = passes_.size() <= (spec_.along ? 1 : 0);
    int64_t turn = std::count_if(passes_.begin(), passes_.begin() + static_cast<int64_t>(pass), asks);
    for (size_t i = 0; i < pointers.size(); ++i) {
      const Spec::Operand& operand = spec_.operands[i];
      if (operand.lanes != Lanes::contiguous || !operand.is_large || (i == inputs_ && spec_.bypasses_cache)) continue;
      if (!is_lone_sweep && !(operand.varies_in_row && operand.varies_by_row)) continue;
      Pointers ahead = pointers;
      if (!is_lone_sweep && (i < inputs_ || stashed_ < 0))
        ahead[i] = b_.scalar_op(Op::add, pointers[i], argument(i, Spec::group_step));
      for (const Slot& slot : slots) {
        if (slot.vector * lanes_ * size_of(operand.dtype) % cache_line != 0 || turn++ % turns != 0) continue;
        b_.prefetch(place_of(i, ahead, slot).address + (is_lone_sweep ? prefetch_distance : 0), is_lone_sweep ? 1 : 2);
      }
    }
  }

  void accumulate(int id, const Accumulator& accumulator, std::span<const Reg> states, const Pointers& pointers,
                  Slots slots, std::span<NodeValues> values) {
    const int term = nodes_[id].args[0];
    const expr::Node& node = nodes_[term];
    const bool masked = spec_.along && slots.back().lanes < lanes_;
    const bool fused =
        reducer_of(id) == Reducer::sum && node.op == Op::mul && is_float(node.type) && !masked && !values[0][term];
    for (int root : fused ? std::vector<int>{node.args[0], node.args[1]} : std::vector{term})
      emit(root, pointers, slots, values);
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const NodeValues& value = values[slot];
      if (fused)
        b_.update(states[slot], Op::fma, value[node.args[0]], value[node.args[1]], states[slot]);
      else if (!masked || slots[slot].lanes == lanes_)
        accumulator.add(states[slot], value[term]);
      else
        accumulator.add(states[slot],
                        keep_lanes(b_, node.type, value[term], 0, slots[slot].lanes, accumulator.identity()));
    }
  }

  struct KnownScalar {
    Op op;
    Reg a, b, result;
  };

  Builder& b_;
  const Spec& spec_;
  const Expanded expanded_;
  const expr::Formula& formula_;
  const std::vector<expr::Node>& nodes_;
  const int lanes_;
  const size_t inputs_;
  const std::vector<int> depths_;
  std::vector<bool> varies_in_row_, varies_by_lane_;
  std::vector<Pass> passes_;
  int stashed_ = -1;
  size_t stashing_pass_ = 0;
  std::vector<KnownScalar> scalars_;
  std::map<int, Reg> row_scalars_;  ///< The integers that are the same for a whole row.
  std::map<int, Reg> row_offsets_;  ///< For indexed loads whose offset is the same for a whole row, in bytes.
};

}  // namespace

KernelPointer loops_kernel(const Spec& spec) {
  Key key;
  key << spec.formula << spec.along << spec.reduced_loops << spec.unroll << spec.tail << spec.fixed_vectors
      << spec.row_group << spec.long_sums << spec.may_stash << spec.bypasses_cache << spec.summed_outputs;
  for (const auto& [dtype, lanes, in_row, by_row, is_large] : spec.operands)
    key << (static_cast<int>(dtype) << 8 | static_cast<int>(lanes) << 3 | in_row << 2 | by_row << 1 | is_large);
  return cached_kernel(spec.formula.has(Op::reduce) ? "reduce" : "map", key,
                       [&](Builder& builder) { Generator(builder, spec).run(); });
}

}  // namespace kiln::cpu
