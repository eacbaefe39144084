#include "gpu/kernels/scan.hpp"

#include <bit>

#include "gpu/source/printer.hpp"

namespace kiln::gpu {
namespace {

/// Leaves a number that is out of range, and so not 0, where the runner looks for it.
void report_fault(Writer& w, const ops::Step& step, const Code& number) {
  const Code fault = w.pointer(fault_operand(step));
  w.line("if (!{}) TRAP();", fault);
  w.line("*(GLOBAL long*){} = {};", fault, number);
}

}  // namespace

// Each thread of a row's team sums its own stretch, and goes over it again once it knows what lies before.
Launch write_scan(const Driver& driver, const ops::Step& step) {
  const int axis = step.as<ops::Scan>()->axis, threads = std::min(driver.capabilities.max_threads, 256);
  const int64_t length = step.extents[axis], rows = element_count(step.extents) / length;
  const auto team = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(
      length / 16, 1, std::clamp<int64_t>(driver.capabilities.units * int64_t{2048} / rows, 1, threads))));
  const Operands operands(step);
  const Operand &source = operands.sources[0], &output = operands.outputs[0];
  // Wide, so that a long sum doesn't drift.
  const std::string_view type = !is_float(source.dtype) ? "ulong" : driver.capabilities.has_f64 ? "double" : "float";

  Writer w(driver, step, "scan", threads);
  const Code row = w.index("BLOCK * {0} + THREAD % {0}", threads / team),
             member = w.index("THREAD / {}", threads / team);
  const Code stretch = w.size(ceil_div(length, team)), first = w.product(member, stretch);
  const Code end =
      w.index("{} ? lesser({} + {}, {}) : 0", w.is_below(row, w.size(rows)), first, stretch, w.size(length));
  const Place place = {{without(identity_order(step.extents.size()), 1U << axis), row}, {{axis}, "i"}};
  const Code sum = w.variable(type, "0");
  const auto sweep = [&](bool stores) {
    const Writer::Scope each = w.block("for (Index i = {}; i < {}; ++i)", first, end);
    w.line("{} += {};", sum, load(w, source, offset_of(w, step.extents, source, place), 1).element(w, 0));
    if (stores)
      store(w, output, offset_of(w, step.extents, output, place), Codes{text("({}){}", type_name(output.dtype), sum)});
  };
  if (team > 1) {
    sweep(false);
    const Code shared = w.local_array(type, threads);
    w.line("{0}[THREAD] = {1}, {1} = 0;", shared, sum);
    w.line("SYNC();");
    w.line("for (int i = THREAD % {0}; i < THREAD; i += {0}) {1} += {2}[i];", threads / team, sum, shared);
  }
  sweep(true);
  return w.finish(ceil_div(rows, threads / team));
}

Launch write_index_check(const Driver& driver, const ops::Step& step) {
  const Operand indices = Operands(step).sources[0];
  const int64_t count = element_count(step.extents);
  Writer w(driver, step, "check", std::min(driver.capabilities.max_threads, 256));
  const Code number = w.index("BLOCK * {} + THREAD", w.threads);
  w.line("if ({} >= {}) return;", number, w.size(count));
  const Code index = load(w, indices, w.offset(number, step.extents, indices.strides), 1).element(w, 0);
  w.line("if ({0} >= -{1} && {0} < {1}) return;", index, w.wide_size(step.as<ops::IndexCheck>()->size));
  report_fault(w, step, index);
  return w.finish(ceil_div(count, w.threads));
}

Launch write_append(const Driver& driver, const ops::Step& step) {
  const Operands operands(step);
  const Operand &source = operands.sources[0], &lengths = operands.sources[1], &cache = operands.outputs[0];
  const int positions = step.extents.size() - 2;
  const int64_t count = element_count(step.extents), capacity = step.as<ops::Append>()->capacity;
  ops::Step whole = step;  // Indices have to reach all of the cache.
  whole.extents[positions] = capacity;
  Writer w(driver, whole, "append", std::min(driver.capabilities.max_threads, 256));
  const Code number = w.index("BLOCK * {} + THREAD", w.threads);
  const auto offset = [&](const Operand& operand) { return w.offset(number, step.extents, operand.strides); };
  w.line("if ({} >= {}) return;", number, w.size(count));
  const Code length = load(w, lengths, offset(lengths), 1).element(w, 0);
  {
    const Writer::Scope misfit =
        w.block("if ({0} < 0 || {0} > {1})", length, w.wide_size(capacity - step.extents[positions]));
    report_fault(w, step, length);
    w.line("return;");
  }
  const Code place = w.index("{} + {} * {}", offset(cache), length, w.size(step.outputs[0].strides[positions]));
  store(w, cache, place, Codes{load(w, source, offset(source), 1).element(w, 0)});
  return w.finish(ceil_div(count, w.threads));
}

}  // namespace kiln::gpu
