#include "gpu/kernels/scatter.hpp"

#include "gpu/source/printer.hpp"

namespace kiln::gpu {

namespace {

Code merged(Writer& w, expr::Reducer reducer, DType type, const Code& old, const Code& update) {
  expr::Formula formula;
  const expr::Expr first = formula.load(0, type), second = formula.load(1, type);
  const int result = combine(reducer, first, second).id;
  return Printer(w, formula, {}, {}).value(result, {}, {{first.id, old}, {second.id, update}});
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
  const Code number = w.index("BLOCK * {} + THREAD", w.threads);
  const auto [stretch, line] = w.divide(number, lines);
  const Code first = w.product(stretch, w.size(length));
  w.line("if ({} >= {}) return;", first, w.size(size));
  const Code end = w.index("min({} + {}, (Index){})", first, w.size(length), w.size(size));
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
  {
    const Writer::Scope each = w.block("for (Index i = {}; i < {}; ++i)", first, end);
    store(w, output, in_output("i"), Codes{load(w, x, in_x("i"), 1).element(w, 0)});
  }
  const Codes index = w.unravel(line, across);
  for (int place = 0; place < order.size(); ++place)
    if (order[place] != axis && updated[order[place]] < across[place])
      w.line("if ({} >= {}) return;", index[place], w.size(updated[order[place]]));

  // Loads go out in batches, and a place that is hit again and again stays in a register.
  constexpr int batch = 8;
  const Code count = w.size(updated[axis]), held = w.variable("Index", first);
  const auto current = [&](const Code& place) { return load(w, output, in_output(place), 1).element(w, 0); };
  const Code value = w.variable(type_name(output.dtype), current(first));
  {
    const Writer::Scope each = w.block("for (Index i = 0; i < {}; i += {})", count, batch);
    Codes places, lands, news;
    for (int i = 0; i < batch; ++i) {
      const Code at = w.index("min(i + {}, (Index){} - 1)", i, count);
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
  return w.finish(ceil_div(lines * ceil_div(size, length), w.threads));
}

}  // namespace kiln::gpu
