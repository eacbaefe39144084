#include "gpu/kernels/loops_kernel.hpp"

#include "gpu/kernels/exchange.hpp"

namespace kiln::gpu {
namespace {

using expr::Op;
using expr::Reducer;

Operands operands_of(const ops::Step& step, const LoopsTiling& tiling) {
  Operands operands(step);
  if (!tiling.peels) return operands;
  const Dims aligned = peeled_operand(step)->strides;
  for (auto* list : {&operands.inputs, &operands.outputs})
    for (Operand& operand : *list) {
      operand.has_shifted_runs = operand.strides == aligned;
      if (!operand.has_shifted_runs) operand.alignment = size_of(operand.dtype);
    }
  return operands;
}

class LoopsWriter {
 public:
  LoopsWriter(const Driver& driver, const ops::Step& step, const LoopsTiling& tiling)
      : step_(step),
        tiling_(tiling),
        shape_(step, tiling),
        operands_(operands_of(step, tiling)),
        depths_(step.formula.reduction_depths()),
        w_(driver, step, step.reduced() ? "reduce" : "map", tiling.threads()),
        printer_(w_, step.formula, step.extents, operands_.inputs, has_rough_outputs(step)),
        team_{tiling.column_threads, shape_.is_along, tiling.summing_blocks > 0},
        totals_(shape_.is_along ? 1 : tiling.lanes) {
    w_.cluster = tiling.cluster;
    w_.resident_blocks = resident_blocks(step, tiling);
  }

  Launch write() {
    if (tiling_.cluster > 1) begin_cluster(w_);
    const int fast = shape_.is_along ? tiling_.column_threads : tiling_.row_threads;
    row_thread_ = w_.index(shape_.is_along ? "THREAD / {}" : "THREAD % {}", fast);
    column_thread_ = w_.index(shape_.is_along ? "THREAD % {}" : "THREAD / {}", fast);
    if (tiling_.summing_blocks) {
      write_summing_rows();
    } else if (step_.reduced()) {
      write_rows(w_.index("BLOCK / {}", tiling_.cluster), w_.index("BLOCK % {}", tiling_.cluster));
    } else {
      // Going backwards, a map starts on what the step before it left in the cache.
      const Codes tile = w_.unravel(w_.index("{} - BLOCK", w_.size(shape_.blocks - 1)), tiles_in_memory_order());
      const Code row_tile = w_.sum(w_.product(tile[0], w_.size(tiles_in_memory_order()[2])), tile[2]);
      write_rows(row_tile, tile[1]);
    }
    return w_.finish(shape_.blocks);
  }

 private:
  /// A run. One that is not valid is moved onto one that is, so that loads need no branch.
  struct Item {
    Place place;
    Code column, in_row;
    int lanes() const { return place.back().run; }
  };

  /// Rows on axes outside the columns' come first, if they start tiles of their own.
  Dims tiles_in_memory_order() const {
    int64_t outer = 1;
    for (int64_t axis : shape_.row_axes)
      outer *= shape_.column_axes.empty() || axis < shape_.column_axes[0] ? step_.extents[axis] : 1;
    if (shape_.row_tiles % outer != 0) outer = 1;
    return {outer, shape_.column_tiles, shape_.row_tiles / outer};
  }

  void write_rows(const Code& row_tile, const Code& column_tile) {
    row_ = w_.sum(w_.product(row_tile, tiling_.row_threads), row_thread_);
    if (tiling_.row_threads > 1) {
      is_row_ = w_.let("bool", "{} < {}", row_, w_.size(shape_.rows));
      row_ = w_.index("{} ? {} : 0", is_row_, row_);
    }
    first_column_ = w_.product(column_tile, int64_t{tiling_.items} * tiling_.column_threads);
    if (tiling_.peels) {
      head_ = w_.index("-{} & {}", offset_of(w_, step_.extents, *peeled_operand(step_), {{shape_.row_axes, row_}}),
                       tiling_.lanes - 1);
      runs_ = w_.index("({} - {}) / {}", w_.size(step_.extents.back()), head_, tiling_.lanes);
    }
    if (!tiling_.streams) start_loads(held_items());
    if (tiling_.summing_blocks && w_.device.is_cuda()) prefetch_later_row();
    for (int depth = 1; depth <= std::ranges::max(depths_); ++depth) reduce(depth);

    std::vector<int> of_rows, of_elements;
    for (int output = 0; output < std::ssize(step_.outputs); ++output) {
      const Dims& strides = operands_.outputs[output].strides;
      const bool is_of_rows = step_.reduced() && replaced(strides, step_.reduced(), 0) == strides;
      (is_of_rows && !is_summed(output) ? of_rows : of_elements).push_back(output);
    }
    if (!of_elements.empty()) sweep([&](const std::vector<Item>& items) { store(items, of_elements); });
    const Code is_first = w_.let("bool", "{} + {} == 0", first_column_, column_thread_);
    head_ = "0";
    if (!of_rows.empty()) store({{place_at("0"), "0", is_first}}, of_rows);
  }

  bool is_summed(int output) const { return has_axis(step_.as<ops::Loops>()->summed_outputs, output); }

  void write_summing_rows() {
    for (int output = 0; output < std::ssize(step_.outputs); ++output)
      for (int i = 0; is_summed(output) && i < tiling_.items * tiling_.lanes; ++i)
        column_sums_[output].push_back(w_.variable(type_name(step_.outputs[output].dtype), "0"));
    {
      const Writer::Scope tiles = w_.block("for (Index tile = BLOCK; tile < {}; tile += {})", w_.size(shape_.row_tiles),
                                           w_.size(shape_.blocks));
      write_rows("tile", "0");
    }
    row_ = "0";
    const std::vector<Item> items = items_from("0");
    const Code part = w_.product("BLOCK", w_.size(shape_.columns));
    for (const auto& [output, sums] : column_sums_)
      for (int item = 0; item < tiling_.items; ++item) {
        const Operand& operand = operands_.outputs[output];
        const int width = std::min(tiling_.lanes, widest_access / size_of(operand.dtype));
        for (int at = 0; at < tiling_.lanes; at += width) {
          const auto first = sums.begin() + item * tiling_.lanes + at;
          const Codes totals =
              exchange(w_, {tiling_.row_threads, false}, {Reducer::sum, operand.dtype}, {first, first + width});
          const Writer::Scope inside = w_.when(w_.both(items[item].in_row, w_.let("bool", "{} == 0", row_thread_)));
          gpu::store(w_, operand, w_.index("({} + {}) * {} + {}", part, items[item].column, tiling_.lanes, at), totals);
        }
      }
  }

  Place place_at(const Code& column, int run = 1, int at = 0) {
    if (shape_.is_along)
      return {{shape_.row_axes, row_},
              {shape_.column_axes, w_.sum(head_, w_.product(column, tiling_.lanes)), tiling_.lanes}};
    return {{shape_.column_axes, column, run, at}, {shape_.row_axes, w_.product(row_, tiling_.lanes), tiling_.lanes}};
  }

  std::vector<Item> items_from(const Code& first) {
    const bool adjacent = tiling_.has_adjacent_items, as_run = adjacent && shape_.columns % tiling_.items == 0;
    const bool is_whole = shape_.columns % tiling_.span() == 0 && !tiling_.peels;
    const Code start = w_.sum(first, w_.product(column_thread_, adjacent ? tiling_.items : 1));
    std::vector<Item> items;
    for (int item = 0; item < tiling_.items; ++item) {
      Code column = w_.sum(start, as_run ? 0 : adjacent ? item : item * tiling_.column_threads), in_row;
      if (!is_whole) {
        in_row = w_.let("bool", "{} < {}", column, tiling_.peels ? runs_ : w_.size(shape_.columns));
        column = w_.index("{} ? {} : 0", in_row, column);
      }
      items.push_back({as_run ? place_at(column, tiling_.items, item) : place_at(column), column, in_row});
    }
    return items;
  }

  /// The element before or after a peeled row's runs that the thread takes, if any.
  Item end_item() {
    const Code member = w_.sum(first_column_, column_thread_);
    const Code column = w_.index("{0} < {1} ? {0} : {0} + {2} * {3}", member, head_, runs_, tiling_.lanes);
    const int64_t length = step_.extents.back();
    return {{{shape_.row_axes, row_}, {shape_.column_axes, w_.or_zero(column, length)}},
            column,
            w_.is_below(column, w_.size(length))};
  }

  std::vector<Item> held_items() {
    std::vector<Item> items = items_from(first_column_);
    if (tiling_.peels) items.push_back(end_item());
    return items;
  }

  std::vector<const Operand*> large_inputs() const {
    std::vector<const Operand*> inputs;
    for (const expr::Node& node : step_.formula.nodes)
      if (node.op == Op::load && distinct_bytes(step_.inputs[node.bits], step_.extents) >=
                                     element_count(step_.extents) * size_of(step_.inputs[node.bits].dtype))
        inputs.push_back(&operands_.inputs[node.bits]);
    return inputs;
  }

  /// Asks for all the large inputs at once, before anything waits for one.
  void start_loads(const std::vector<Item>& items) {
    for (const Operand* input : large_inputs())
      for (const Item& item : items) printer_.fetch(*input, item.place);
  }

  /// A block that stays has too few rows under way to keep the memory busy.
  void prefetch_later_row() {
    const Code later = w_.sum(row_, w_.size(shape_.blocks * tiling_.row_threads));
    const Writer::Scope exists = w_.when(w_.is_below(later, w_.size(shape_.rows)));
    for (const Operand* input : large_inputs())
      for (Item item : held_items()) {
        item.place[0].first = later;
        prefetch(w_, *input, offset_of(w_, step_.extents, *input, item.place), 2);
      }
  }

  void sweep(const std::function<void(const std::vector<Item>&)>& visit) {
    if (!tiling_.streams) return visit(held_items());
    if (tiling_.peels) visit({end_item()});
    const Writer::Scope chunks = w_.block("for (Index first = {}; first < {}; first += {})", first_column_,
                                          w_.size(shape_.columns), tiling_.span());
    visit(items_from("first"));
  }

  /// Each row that the thread has lanes in has its own totals.
  int slot_of(int lane) const { return shape_.is_along ? 0 : lane; }

  Code value(int node, const Item& item, int lane) {
    return printer_.value(node, lane_of(item.place, lane), totals_[slot_of(lane)]);
  }

  /// Combines a term of each valid element, for each row. Each item is folded alone first, which needs one test.
  Codes fold(const std::vector<Item>& items, const Reduction& reduction,
             const std::function<Code(const Item&, int lane)>& term) {
    const std::string_view type = type_name(reduction.type);
    const auto add = [&](Code& state, const Code& x) {
      state = state.empty() ? x : w_.let(type, "{}", reduction.combined(state, x));
    };
    Codes totals(totals_.size());
    for (const Item& item : items) {
      Codes parts(totals_.size());
      for (int lane = 0; lane < item.lanes(); ++lane) add(parts[slot_of(lane)], term(item, lane));
      for (size_t slot = 0; slot < parts.size(); ++slot)
        add(totals[slot], item.in_row.empty()
                              ? parts[slot]
                              : w_.let(type, "{} ? {} : {}", item.in_row, parts[slot], reduction.identity()));
    }
    return totals;
  }

  Codes fold_node(const std::vector<Item>& items, const Reduction& reduction, int node) {
    return fold(items, reduction, [&](const Item& item, int lane) { return value(node, item, lane); });
  }

  Codes squares_about(const std::vector<Item>& items, DType type, int node, const Codes& means) {
    return fold(items, {Reducer::sum, type}, [&](const Item& item, int lane) {
      const Code distance = w_.let(type_name(type), "{} - {}", value(node, item, lane), means[slot_of(lane)]);
      return w_.let(type_name(type), "{0} * {0}", distance);
    });
  }

  Codes variables(DType type, const Code& start) {
    Codes names;
    for (size_t slot = 0; slot < totals_.size(); ++slot) names.push_back(w_.variable(type_name(type), start));
    return names;
  }

  /// A thread's count, means and squares about those, to which each chunk is joined by Chan's rule.
  struct Moments {
    Code count;
    Codes means, squares;
  };

  void join(const Moments& moments, const std::vector<Item>& items, DType type, int node) {
    const std::string_view name = type_name(type);
    Code valid = "0";
    for (const Item& item : items) valid += " + " + (item.in_row.empty() ? "1" : item.in_row);
    const Code count = w_.let(name, "({})(({}) * {})", name, valid, shape_.is_along ? items[0].lanes() : 1);
    const Code inverse = w_.let(name, "1 / fmax({}, ({})1)", count, name);
    const Code share = w_.variable(name, text("{0} / fmax({0} + {1}, ({2})1)", count, moments.count, name));
    Codes means = fold_node(items, {Reducer::sum, type}, node);
    for (Code& mean : means) mean = w_.let(name, "{} * {}", mean, inverse);
    const Codes squares = squares_about(items, type, node, means);
    for (size_t slot = 0; slot < means.size(); ++slot) {
      const Code distance = w_.variable(name, text("{} - {}", means[slot], moments.means[slot]));
      w_.line("{0} = fma({1}, {2}, {0});", moments.means[slot], distance, share);
      w_.line("{0} += fma({1} * ({2} * {3}), {1}, {4});", moments.squares[slot], distance, moments.count, share,
              squares[slot]);
    }
    w_.line("{} += {};", moments.count, count);
  }

  /// One pass, for the reductions that wait for the same earlier ones.
  void reduce(int depth) {
    // A spread needs its argument's sum, which the formula often asks for too.
    std::map<std::pair<int, Reducer>, Codes> states;
    std::map<int, Moments> moments;
    std::vector<int> nodes;
    for (int id = 0; id < std::ssize(depths_); ++id) {
      const expr::Node& node = step_.formula.nodes[id];
      if (node.op != Op::reduce || depths_[id] != depth) continue;
      nodes.push_back(id);
      const bool is_spread = static_cast<Reducer>(node.bits) == Reducer::spread;
      const Reduction reduction{is_spread ? Reducer::sum : static_cast<Reducer>(node.bits), node.type};
      Codes& state = states[{node.args[0], reduction.reducer}];
      if (state.empty() && tiling_.streams) state = variables(node.type, reduction.identity());
      if (is_spread && tiling_.streams)
        moments[node.args[0]] = {w_.variable(type_name(node.type), "0"), variables(node.type, "0"),
                                 variables(node.type, "0")};
    }
    const auto type_of = [&](int node) { return step_.formula.nodes[node].type; };
    sweep([&](const std::vector<Item>& items) {
      for (auto& [key, state] : states) {
        const Reduction reduction{key.second, type_of(key.first)};
        const Codes parts = fold_node(items, reduction, key.first);
        for (size_t slot = 0; slot < state.size(); ++slot)
          w_.line("{} = {};", state[slot], reduction.combined(state[slot], parts[slot]));
        if (!tiling_.streams) state = parts;
      }
      for (const auto& [node, kept] : moments) join(kept, items, type_of(node), node);
    });
    for (auto& [key, state] : states) state = exchange(w_, team_, {key.second, type_of(key.first)}, state);

    for (int id : nodes) {
      const expr::Node& node = step_.formula.nodes[id];
      const auto reducer = static_cast<Reducer>(node.bits);
      const Codes totals = reducer == Reducer::spread
                               ? spread(node, states[{node.args[0], Reducer::sum}], moments[node.args[0]])
                               : states[{node.args[0], reducer}];
      for (size_t slot = 0; slot < totals.size(); ++slot) totals_[slot][id] = totals[slot];
    }
  }

  Codes spread(const expr::Node& node, Codes means, const Moments& moments) {
    const std::string_view name = type_name(node.type);
    const Code count = w_.size(element_count(permuted(step_.extents, shape_.column_axes)));
    for (Code& mean : means) mean = w_.let(name, "{} / ({}){}", mean, name, count);
    Codes squares = tiling_.streams ? Codes() : squares_about(held_items(), node.type, node.args[0], means);
    for (size_t slot = 0; slot < moments.means.size(); ++slot) {
      const Code distance = w_.variable(name, text("{} - {}", moments.means[slot], means[slot]));
      squares.push_back(text("fma({0} * {1}, {0}, {2})", distance, moments.count, moments.squares[slot]));
    }
    return exchange(w_, team_, {Reducer::sum, node.type}, squares);
  }

  void store(const std::vector<Item>& items, const std::vector<int>& outputs) {
    std::vector<Codes> values;
    for (const Item& item : items)
      for (int output : outputs) {
        values.emplace_back();
        const bool has_lanes = operands_.outputs[output].strides.back() != 0;
        for (int lane = 0; lane < (has_lanes ? item.lanes() : 1); ++lane)
          values.back().push_back(value(step_.formula.results[output], item, lane));
      }
    auto next = values.begin();
    for (int i = 0; i < std::ssize(items); ++i)
      for (int output : outputs) {
        const Operand& operand = operands_.outputs[output];
        const Writer::Scope inside =
            w_.when(w_.both(w_.both(is_row_, items[i].in_row), is_first_of_equals(operand, items[i])));
        for (int lane = 0; lane < tiling_.lanes && is_summed(output); ++lane)
          w_.line("{} += {};", column_sums_[output][i * tiling_.lanes + lane], (*next)[lane]);
        if (!is_summed(output)) printer_.store(operand, items[i].place, *next);
        ++next;
      }
  }

  /// An output may repeat along only some of the reduced axes, and one element writes for all.
  Code is_first_of_equals(const Operand& output, const Item& item) {
    Operand repeats{.strides = Dims::filled(step_.extents.size(), 0)};
    for (int axis = 0; axis < step_.extents.size(); ++axis)
      repeats.strides[axis] = has_axis(step_.reduced(), axis) && output.strides[axis] == 0;
    const Code distance = offset_of(w_, step_.extents, repeats, item.place);
    return distance == "0" ? "" : w_.let("bool", "{} == 0", distance);
  }

  const ops::Step& step_;
  const LoopsTiling& tiling_;
  const LoopsShape shape_;
  const Operands operands_;
  const std::vector<int> depths_;
  Writer w_;
  Printer printer_;
  const Team team_;
  std::vector<Printer::Given> totals_;
  std::map<int, Codes> column_sums_;
  Code row_thread_, column_thread_, row_, is_row_, first_column_;
  Code head_ = "0", runs_;  ///< Of a peeled row: the elements before its first run, and how many runs follow.
};

}  // namespace

LoopsShape::LoopsShape(const ops::Step& step, const LoopsTiling& tiling)
    : row_axes(without(identity_order(step.extents.size()), tiling.columns)),
      column_axes(without(identity_order(step.extents.size()), ~tiling.columns)),
      is_along(has_axis(tiling.columns, step.extents.size() - 1)),
      rows(element_count(permuted(step.extents, row_axes)) / (is_along ? 1 : tiling.lanes)),
      columns(element_count(step.extents) / tiling.lanes / rows),
      row_tiles(ceil_div(rows, tiling.row_threads)),
      column_tiles(step.reduced() ? tiling.cluster : ceil_div(columns, tiling.span())),
      blocks(tiling.summing_blocks ? tiling.summing_blocks : row_tiles * column_tiles) {}

std::optional<Operand> peeled_operand(const ops::Step& step) {
  for (const Operand& input : Operands(step).inputs)
    if (input.strides.back() == 1 && input.alignment == widest_access &&
        distinct_bytes(step.inputs[input.number], step.extents) == element_count(step.extents) * size_of(input.dtype))
      return input;
  return std::nullopt;
}

int resident_blocks(const ops::Step& step, const LoopsTiling& tiling) {
  const bool sums_lanes = step.reduced() && !has_axis(tiling.columns, step.extents.size() - 1);
  const int held = tiling.lanes * (tiling.items * (tiling.summing_blocks ? 5 : 1) + (sums_lanes ? 2 : 0));
  const int registers =
      (held + (tiling.peels ? 28 : 16) + 4 * static_cast<int>(step.inputs.size())) * step.formula.width() / 4;
  const auto warps = static_cast<int>(ceil_div(tiling.threads(), warp));
  int blocks = std::clamp(2048 / (warps * std::max(registers, 48)), 1, 16);
  // Each quarter of a unit has registers of its own, and takes whole warps.
  while (blocks > 1 && 512 / ceil_div(int64_t{blocks} * warps, 4) < registers - 8) --blocks;
  return blocks;
}

Launch write_loops(const Driver& driver, const ops::Step& step, const LoopsTiling& tiling) {
  return LoopsWriter(driver, step, tiling).write();
}

}  // namespace kiln::gpu
