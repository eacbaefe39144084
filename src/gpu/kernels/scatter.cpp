#include "gpu/kernels/scatter.hpp"

#include "gpu/source/printer.hpp"

namespace kiln::gpu {

namespace {

constexpr int batch = 8;  ///< So many loads go out together.

Code merged(Writer& w, expr::Reducer reducer, DType type, const Code& old, const Code& update) {
  expr::Formula formula;
  const expr::Expr first = formula.load(0, type), second = formula.load(1, type);
  const int result = combine(reducer, first, second).id;
  return Printer(w, formula, {}, {}).value(result, {}, {{first.id, old}, {second.id, update}});
}

/// Each thread looks at its share of the indices, and leaves in local memory the range of batches in which some are
/// from `first` up to `end`.
Code ranges_that_land(Writer& w, const Operand& indices, int axis, int64_t count, const Code& first, const Code& end) {
  Code ranges = w.local_array("Index", 2 * int64_t{w.threads});
  const Code share = w.size(round_up(ceil_div(count, w.threads), batch));
  const Code low = w.variable("Index", w.size(count)), high = w.variable("Index", "0");
  {
    const Writer::Scope each =
        w.block("for (Index i = THREAD * {0}; i < lesser((THREAD + 1) * {0}, {1}); ++i)", share, w.size(count));
    const Code place = load(w, indices, w.product("i", w.size(indices.strides[axis])), 1).element(w, 0);
    w.line("if ({0} >= {1} && {0} < {2}) {3} = lesser({3}, i - i % {5}), {4} = i + 1;", place, first, end, low, high,
           batch);
  }
  w.line("{0}[2 * THREAD] = {1}, {0}[2 * THREAD + 1] = {2};", ranges, low, high);
  w.line("SYNC();");
  return ranges;
}

}  // namespace

// Each thread owns a stretch of one line of the result. It goes through that line's updates in order and applies those
// that land there, so there are no atomics and the bits never change.
Launch write_scatter(const Driver& driver, const ops::Step& step) {
  const auto& [axis, reducer] = *step.as<ops::Scatter>();
  const Operands operands(step);
  const Operand &x = operands.sources[0], &indices = operands.sources[1], &updates = operands.sources[2],
                &output = operands.outputs[0];
  const Dims& updated = step.sources[2].shape;
  const int64_t size = step.extents[axis], lines = element_count(step.extents) / size;
  const int64_t length = ceil_div(size, ceil_div(driver.capabilities.units * int64_t{1024}, lines));

  Writer w(driver, step, "scatter", std::min(driver.capabilities.max_threads, 256));
  // Lines with the same indices, as in an embedding's gradient, look through them together.
  const bool shares_indices = lines >= 16 && replaced(indices.strides, ~(1U << axis), 0) == indices.strides;
  const int64_t padded_lines = shares_indices ? round_up(lines, w.threads) : lines;
  const auto [stretch, line] = w.divide(w.index("BLOCK * {} + THREAD", w.threads), padded_lines);
  const Code first = w.product(stretch, w.size(length));
  const Code end = w.index("lesser({} + {}, {})", first, w.size(length), w.size(size));
  const Dims order = memory_order(step.extents, step.outputs[0].strides);
  const Dims across = permuted(replaced(step.extents, 1U << axis, 1), order);
  const auto line_of = [&, line = line](const Operand& operand) {
    return [&w, start = w.offset(line, across, permuted(operand.strides, order)),
            stride = w.size(operand.strides[step.as<ops::Scatter>()->axis])](const Code& index) {
      return w.index("{} + {} * {}", start, index, stride);
    };
  };
  const auto in_x = line_of(x), in_indices = line_of(indices), in_updates = line_of(updates),
             in_output = line_of(output);
  const Code ranges = shares_indices ? ranges_that_land(w, indices, axis, updated[axis], first, end) : "";
  w.line("if ({} >= {} || {} >= {}) return;", first, w.size(size), line, w.size(lines));
  {
    const Writer::Scope each = w.block("for (Index i = {}; i < {}; ++i)", first, end);
    store(w, output, in_output("i"), Codes{load(w, x, in_x("i"), 1).element(w, 0)});
  }
  const Codes index = w.unravel(line, across);
  for (int place = 0; place < order.size(); ++place)
    if (order[place] != axis && updated[order[place]] < across[place])
      w.line("if ({} >= {}) return;", index[place], w.size(updated[order[place]]));

  // A place that is hit again and again stays in a register.
  const Code count = w.size(updated[axis]), held = w.variable("Index", first);
  const auto current = [&](const Code& place) { return load(w, output, in_output(place), 1).element(w, 0); };
  const Code value = w.variable(type_name(output.dtype), current(first));
  {
    const Writer::Scope shares = w.block(shares_indices ? "for (int j = 0; j < {}; j += 2)" : "", 2 * w.threads);
    const Writer::Scope each = w.block("for (Index i = {}; i < {}; i += {})", shares_indices ? ranges + "[j]" : "0",
                                       shares_indices ? ranges + "[j + 1]" : count, batch);
    Codes places, lands, news;
    for (int i = 0; i < batch; ++i) {
      const Code at = w.index("lesser(i + {}, {} - 1)", i, count);
      places.push_back(w.index("{}", load(w, indices, in_indices(at), 1).element(w, 0)));
      lands.push_back(w.let("bool", "i + {0} < {1} && {2} >= {3} && {2} < {4}", i, count, places[i], first, end));
      news.push_back(load(w, updates, in_updates(at), 1, lands[i]).element(w, 0));
    }
    for (int i = 0; i < batch; ++i) {
      const Writer::Scope hit = w.when(lands[i]);
      {
        const Writer::Scope elsewhere = w.block("if ({} != {})", places[i], held);
        store(w, output, in_output(held), Codes{value});
        w.line("{} = {};", held, places[i]);
        if (reducer) w.line("{} = {};", value, current(places[i]));
      }
      w.line("{} = {};", value, reducer ? merged(w, *reducer, output.dtype, value, news[i]) : news[i]);
    }
  }
  store(w, output, in_output(held), Codes{value});
  return w.finish(ceil_div(padded_lines * ceil_div(size, length), w.threads));
}

}  // namespace kiln::gpu
