// A thread holds all taps of one pair of channels, or of a few depthwise ones, and goes through a part of the positions
// a few neighbours at a time, which share their loads.
#include "gpu/kernels/window_gradient.hpp"

#include <numeric>

#include "gpu/kernels/afterword.hpp"
#include "gpu/kernels/window.hpp"
#include "gpu/source/memory.hpp"

namespace kiln::gpu {
namespace {

constexpr int64_t most_taps = 81;

void write(Routine& routine, const Driver& driver, const ops::Step& step, int lanes, int run) {
  const auto& [geometry, groups] = *step.as<ops::ConvolutionWeights>();
  const Operands operands(step);
  const Operand &dy = operands.sources[0], &x = operands.sources[1];
  const Dims& positions = step.sources[0].shape;
  const int axes = geometry.kernel.size();
  const int64_t taps = element_count(geometry.kernel), pairs = step.extents[0] * step.extents[1];
  Dims runs = without(positions, 2U);
  runs.back() = ceil_div(runs.back(), run);
  // Many parts fill the device, and keep each sum short.
  const int64_t length = std::clamp<int64_t>(
                    element_count(runs) * pairs / lanes / (driver.capabilities.units * int64_t{1024}), 4, 512),
                parts = ceil_div(element_count(runs), length);

  Writer w(driver, step, "window_gradient", std::min(driver.capabilities.max_threads, 128));
  const Code number = w.index("(BLOCK * {} + THREAD) * {}", w.threads, lanes);
  w.line("if ({} >= {}) return;", number, w.size(parts * pairs));
  const auto [part, pair] = w.divide(number, pairs);
  const auto [output, input] = w.divide(pair, step.extents[1]);
  const Code channel =
      w.sum(w.product(w.divide(output, step.extents[0] / groups).first, w.size(step.extents[1])), input);
  const Code sums = w.array(type_name(step.sum_type()), taps * lanes, "0");
  {
    const Writer::Scope each = w.block("for (Index run = {0} * {1}; run < lesser({0} * {1} + {1}, {2}); ++run)", part,
                                       w.size(length), w.size(element_count(runs)));
    Codes first = w.unravel("run", runs);
    first.back() = w.product(first.back(), run);
    // Gives the element at the run's start times `steps`, plus `shifts`, and whether there is one.
    const auto read = [&](int source, const Code& in_channel, const Dims& steps, const Dims& shifts) {
      const Operand& image = source ? x : dy;
      Code offset =
          w.sum(w.product(first[0], w.size(image.strides[0])), w.product(in_channel, w.size(image.strides[1])));
      Code inside;
      for (int axis = 0; axis < axes; ++axis) {
        const Code index = w.sum(w.product(first[axis + 1], steps[axis]), shifts[axis]);
        inside = w.both(inside, w.is_below(index, w.size(step.sources[source].shape[axis + 2])));
        offset = w.sum(offset, w.product(index, w.size(image.strides[axis + 2])));
      }
      return std::pair{load(w, image, offset, lanes, inside), inside};
    };
    for (int i = 0; i < run; ++i) {
      const Dims ahead = replaced(Dims::filled(axes, 0), 1U << (axes - 1), i);
      const auto [factor, exists] = read(0, output, Dims::filled(axes, 1), ahead);
      for (int64_t tap = 0; tap < taps; ++tap) {
        Dims shifts = ahead;
        for (int64_t axis = axes - 1, rest = tap; axis >= 0; rest /= geometry.kernel[axis--])
          shifts[axis] = geometry.source_index(static_cast<int>(axis), ahead[axis], rest % geometry.kernel[axis]);
        const Packet pixel = read(1, channel, geometry.strides, shifts).first;
        for (int lane = 0; lane < lanes; ++lane)
          w.line("if ({3}) {0}[{1}] = fma({2}, {4}, {0}[{1}]);", sums, tap * lanes + lane, factor.element(w, lane),
                 i > 0 && positions.back() % run != 0 ? exists : "true", pixel.element(w, lane));
      }
    }
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    Codes values;
    for (int lane = 0; lane < lanes; ++lane) values.push_back(text("{}[{}]", sums, tap * lanes + lane));
    store(w, {scratch_operand(step), step.sum_type()},
          w.index("({} * {} + {}) * {} + {}", part, taps, tap, w.size(pairs), pair), values);
  }
  routine.launches.push_back(w.finish(ceil_div(parts * pairs / lanes, w.threads)));
  add_sum_of_parts(routine, driver, step, parts, joined(subrange(identity_order(axes + 2), 2, axes + 2), {0, 1}));
}

}  // namespace

bool is_window_gradient(const ops::Step& step) {
  const auto* nest = step.as<ops::ConvolutionWeights>();
  return nest && has_small_groups({nest->geometry, nest->groups}, step.extents) &&
         element_count(nest->geometry.kernel) <= most_taps;
}

Candidates window_gradient_candidates(const Driver& driver, const ops::Step& step) {
  const int64_t width = step.sources[0].shape.back(), taps = step.extents.back();
  Candidates candidates;
  const int64_t groups = step.as<ops::ConvolutionWeights>()->groups;
  int most_lanes = step.extents[0] * step.extents[1] == groups ? widest_access / size_of(step.sum_type()) : 1;
  for (const Operand& image : Operands(step).sources) most_lanes = image.width(1, std::gcd(groups, most_lanes));
  for (int lanes = most_lanes; lanes > 0; lanes /= 2)
    for (const int run : {1, 2, 4, 7})
      if (lanes == 1 || lanes * element_count(step.extents) / groups <= 100)
        candidates.push_back(
            {text("lanes={} patch=1x{}", lanes, run),
             static_cast<double>(ceil_div(width, run) * ((1 + ceil_div(8, lanes)) * (run + taps) + run * taps)),
             [&driver, &step, lanes, run](Routine& routine) { write(routine, driver, step, lanes, run); }});
  return candidates;
}

}  // namespace kiln::gpu
