// A thread takes a patch of outputs on the last two axes, for a few neighbouring channels. It reads each input that
// those need once, and uses it for every tap that it is under. Taps that are not unrolled so make a loop.
#include "gpu/kernels/window.hpp"

#include <cmath>
#include <numeric>

#include "gpu/kernels/exchange.hpp"
#include "gpu/source/printer.hpp"

namespace kiln::gpu {
namespace {

struct Patch {
  int lanes;
  Dims outputs;   ///< On each sliding axis.
  Dims unrolled;  ///< The taps on each: all of them, or 1 where they make a loop.
  int threads;
};

struct Channels {
  explicit Channels(const ops::Step& step) {
    if (const auto* convolution = step.as<ops::Convolution>()) {
      inputs = step.sources[1].shape[1];
      outputs = step.extents[1] / convolution->groups;
    }
  }
  bool is_depthwise() const { return inputs == 1 && outputs == 1; }
  int64_t inputs = 1, outputs = 1;  ///< In a group.
};

/// For each input, counted from the patch's corner, the outputs and taps that use it.
using Uses = std::map<std::vector<int64_t>, std::vector<std::pair<int64_t, Dims>>>;

Uses uses_of(const ops::Geometry& geometry, const Patch& patch) {
  Uses uses;
  for (int64_t output = 0; output < element_count(patch.outputs); ++output) {
    const Dims at = index_at(output, patch.outputs);
    Dims tap = Dims::filled(at.size(), 0);
    do {
      std::vector<int64_t> input;
      for (int axis = 0; axis < at.size(); ++axis)
        input.push_back(geometry.source_index(axis, at[axis], tap[axis]) + geometry.pad_before[axis]);
      uses[input].emplace_back(output, tap);
    } while (next_index(tap, patch.unrolled));
  }
  return uses;
}

Dims patch_counts(const ops::Step& step, const Patch& patch) {
  Dims counts = {step.extents[0], step.extents[1] / patch.lanes};
  for (int axis = 0; axis < patch.outputs.size(); ++axis)
    counts.push_back(ceil_div(step.extents[axis + 2], patch.outputs[axis]));
  return counts;
}

class WindowWriter {
 public:
  WindowWriter(const Driver& driver, const ops::Step& step, const Patch& patch)
      : step_(step),
        geometry_(*step.geometry()),
        patch_(patch),
        channels_(step),
        operands_(step),
        reduction_{step.as<ops::Pooling>() ? step.as<ops::Pooling>()->reducer : expr::Reducer::sum, step.sum_type()},
        type_(type_name(reduction_.type)),
        axes_(geometry_.kernel.size()),
        w_(driver, step, "window", patch.threads) {}

  Launch write() {
    const Dims counts = patch_counts(step_, patch_), order = memory_order(step_.extents, step_.outputs[0].strides);
    const Code number = w_.index("BLOCK * {} + THREAD", patch_.threads);
    w_.line("if ({} >= {}) return;", number, w_.size(element_count(counts)));
    const Codes in_order = w_.unravel(number, permuted(counts, order));
    first_.resize(order.size());
    for (int i = 0; i < order.size(); ++i) {
      const int64_t axis = order[i];
      first_[axis] = w_.product(in_order[i], axis == 0 ? 1 : axis == 1 ? patch_.lanes : patch_.outputs[axis - 2]);
    }
    for (int64_t i = 0; i < element_count(patch_.outputs) * patch_.lanes; ++i)
      sums_.push_back(w_.variable(type_, reduction_.identity()));
    write_loop();
    write_results();
    return w_.finish(ceil_div(element_count(counts), patch_.threads));
  }

 private:
  void write_loop() {
    Dims looped;
    for (int axis = 0; axis < axes_; ++axis) looped.push_back(geometry_.kernel[axis] / patch_.unrolled[axis]);
    looped.push_back(channels_.inputs);
    const int64_t turns = element_count(looped), block = std::max<int64_t>(256 / element_count(patch_.unrolled), 1);
    // A long sum is made in blocks, so that it doesn't drift.
    Codes totals;
    for (size_t i = 0; i < sums_.size() && turns > 2 * block && reduction_.reducer == expr::Reducer::sum; ++i)
      totals.push_back(w_.variable(type_, "0"));
    {
      const Writer::Scope loop = w_.block("for (Index turn = 0; turn < {}; ++turn)", turns);
      Codes tap(axes_ + 1);
      Code rest = "turn";
      for (int axis = axes_; axis >= 0; --axis) {
        tap[axis] = looped[axis] == 1 ? "0" : w_.index("{} % {}", rest, looped[axis]);
        if (looped[axis] > 1) rest = w_.index("{} / {}", rest, looped[axis]);
      }
      write_taps(tap);
      if (totals.empty()) return;
      const Writer::Scope block_ends = w_.block("if (turn % {0} == {0} - 1)", block);
      for (size_t i = 0; i < sums_.size(); ++i) w_.line("{0} += {1}, {1} = 0;", totals[i], sums_[i]);
    }
    for (size_t i = 0; i < sums_.size(); ++i) w_.line("{} += {};", sums_[i], totals[i]);
  }

  /// A stride that only a new channel count changes is part of the code, where it costs no instruction.
  Code times(const Code& index, int64_t stride, bool is_fixed) {
    return is_fixed ? w_.product(index, stride) : w_.product(index, w_.size(stride));
  }

  Codes load_lanes(const Operand& operand, int axis, const Code& offset, const Code& valid) {
    const int width = operand.width(axis, patch_.lanes);
    Codes values;
    for (int lane = 0; lane < patch_.lanes; ++lane) {
      const Code further =
          times(std::to_string(lane - lane % width), operand.strides[axis], operand.strides[axis] == 1);
      values.push_back(load(w_, operand, w_.sum(offset, further), width, valid).element(w_, lane % width));
    }
    return values;
  }

  Codes weights_at(const Codes& looped, const Dims& tap) {
    const Operand& weights = operands_.sources[1];
    Code offset = w_.sum(w_.product(first_[1], weights.strides[0]), w_.product(looped[axes_], weights.strides[1]));
    for (int axis = 0; axis < axes_; ++axis)
      offset = w_.sum(offset, w_.product(looped[axis], weights.strides[axis + 2]));
    return load_lanes(weights, 0, w_.sum(offset, kiln::offset_of(tap, subrange(weights.strides, 2, axes_ + 2))), "");
  }

  Codes inputs_at(const Codes& looped, const std::vector<int64_t>& input) {
    const Operand& x = operands_.sources[0];
    const ops::Source& source = step_.sources[0];
    const Code channel = channels_.is_depthwise() ? first_[1]
                                                  : w_.index("{} / {} * {} + {}", first_[1], channels_.outputs,
                                                             channels_.inputs, looped[axes_]);
    Code offset = w_.sum(times(first_[0], x.strides[0], false), times(channel, x.strides[1], false)), valid;
    Codes further;
    for (int axis = 0; axis < axes_; ++axis) {
      const Code corner = w_.index("{} * {} + {} * {} - ({})", first_[axis + 2], geometry_.strides[axis], looped[axis],
                                   geometry_.dilations[axis], geometry_.pad_before[axis]);
      const int64_t stride = x.strides[axis + 2],
                    last_patch = round_up(step_.extents[axis + 2], patch_.outputs[axis]) - patch_.outputs[axis];
      const bool is_fixed = axis == axes_ - 1 && (stride == 1 || stride == source.shape[1]);
      offset = w_.sum(offset, times(corner, stride, is_fixed));
      further.push_back(is_fixed ? text("({})", input[axis] * stride)
                                 : times(std::to_string(input[axis]), stride, false));
      const int64_t highest = geometry_.source_index(axis, last_patch, geometry_.kernel[axis] - patch_.unrolled[axis]);
      if (input[axis] < geometry_.pad_before[axis] || highest + input[axis] >= source.shape[axis + 2])
        valid = w_.both(valid, w_.is_below(w_.sum(corner, input[axis]), w_.size(source.shape[axis + 2])));
    }
    for (const Code& distance : further) offset = w_.sum(offset, distance);
    Codes values = channels_.is_depthwise() ? load_lanes(x, 1, offset, valid)
                                            : Codes(patch_.lanes, load(w_, x, offset, 1, valid).element(w_, 0));
    for (Code& value : values) {
      if (source.zero_point) value = w_.let(type_, "{} - ({})", value, source.zero_point);
      if (!valid.empty() && (source.zero_point || reduction_.reducer != expr::Reducer::sum))
        value = w_.let(type_, "{} ? {} : {}", valid, value, reduction_.identity());
    }
    return values;
  }

  void write_taps(const Codes& looped) {
    for (const auto& [input, uses] : uses_of(geometry_, patch_)) {
      const Codes values = inputs_at(looped, input);
      for (const auto& [output, tap] : uses) {
        const Codes weights = step_.as<ops::Pooling>() ? Codes() : weights_at(looped, tap);
        for (int lane = 0; lane < patch_.lanes; ++lane) {
          const Code& sum = sums_[output * patch_.lanes + lane];
          w_.line("{} = {};", sum,
                  weights.empty() ? reduction_.combined(sum, values[lane])
                  : is_float(reduction_.type)
                      ? text("fma({}, {}, {})", values[lane], weights[lane], sum)
                      : reduction_.combined(sum, text("({} * {})", values[lane], weights[lane])));
        }
      }
    }
  }

  void write_results() {
    std::vector<Results> results;
    for (int64_t output = 0; output < element_count(patch_.outputs); ++output) {
      const Dims at = index_at(output, patch_.outputs);
      Results run{
          {{{0}, first_[0]}}, {}, {sums_.begin() + output * patch_.lanes, sums_.begin() + (output + 1) * patch_.lanes}};
      for (int axis = 0; axis < axes_; ++axis) {
        const int64_t size = step_.extents[axis + 2], whole = size % patch_.outputs[axis];
        Code here = w_.sum(first_[axis + 2], at[axis]);
        if (whole > 0 && at[axis] >= whole) {
          run.valid = w_.both(run.valid, w_.is_below(here, w_.size(size)));
          here = w_.or_zero(here, size);
        }
        run.place.push_back({{axis + 2}, here});
      }
      run.place.push_back({{1}, first_[1], patch_.lanes});
      results.push_back(std::move(run));
    }
    write_epilogue(w_, step_, operands_, results);
  }

  const ops::Step& step_;
  const ops::Geometry& geometry_;
  const Patch& patch_;
  const Channels channels_;
  const Operands operands_;
  const Reduction reduction_;
  const std::string_view type_;
  const int axes_;
  Writer w_;
  Codes first_, sums_;
};

/// In cycles of a unit that issues for 128 threads in each, and whose first cache serves 128 bytes.
double cost_of(const Capabilities& device, const ops::Step& step, const Patch& patch) {
  const ops::Geometry& geometry = *step.geometry();
  const Channels channels(step);
  const int size = size_of(step.sources[0].dtype), last = patch.outputs.size() - 1;
  double inputs = 1;
  for (int axis = 0; axis <= last; ++axis) {
    const int64_t reach =
        geometry.source_index(axis, patch.outputs[axis] - 1, patch.unrolled[axis] - 1) + geometry.pad_before[axis] + 1;
    inputs *= static_cast<double>(std::min(reach, patch.outputs[axis] * patch.unrolled[axis]));
  }
  const auto held = static_cast<double>(element_count(patch.outputs) * patch.lanes);
  const auto taps = static_cast<double>(element_count(patch.unrolled)), weights = step.as<ops::Pooling>() ? 0 : taps;
  const double turns = static_cast<double>(element_count(geometry.kernel) * channels.inputs) / taps;
  const double input_lanes = channels.is_depthwise() ? patch.lanes : 1, widening = size < 4 ? 1.5 : 0;
  const double issued =
      turns * (held * taps + inputs * (3 + widening * input_lanes) + weights * (1 + widening * patch.lanes) + 12) +
      held * (step.formula.cost() + 1 + 6.0 / patch.lanes) + 50;
  // Where channels are not neighbours, the next thread reads a whole patch further on.
  const bool has_channel_threads = step.outputs[0].strides[1] == 1;
  const double spacing =
      has_channel_threads ? input_lanes : static_cast<double>(patch.outputs[last] * geometry.strides[last]);
  const double served = turns * 4 *
                        (inputs * std::max(spacing * size / 4, 1.0) +
                         weights * (has_channel_threads ? std::max(patch.lanes * size / 4.0, 1.0) : 1));
  const double registers = held + weights * patch.lanes * (last > 0 && patch.outputs[last - 1] > 1 ? 0.6 : 0.1) + 32;
  const double waiting = static_cast<double>(element_count(patch_counts(step, patch))) / device.units;
  const double resident = std::min({65536 / registers, 2048.0, waiting});
  const double scattering = !has_channel_threads ? 1 + 0.12 * spacing + held / 200
                                                 : 1 + 0.07 * std::max(std::log2(8.0 / (patch.lanes * size)), 0.0);
  return scattering * std::max(waiting, 128.0) * (std::max(issued, served) + 0.2 * std::min(issued, served)) *
         (1 + 240 / std::max(resident, 128.0));
}

}  // namespace

bool has_small_groups(const ops::Convolution& convolution, const Dims& weights) {
  return convolution.groups > 1 && weights[1] <= 8 && weights[0] / convolution.groups <= 16;
}

bool is_window(const ops::Step& step) {
  const auto* convolution = step.as<ops::Convolution>();
  return step.as<ops::Pooling>() || (convolution && has_small_groups(*convolution, step.sources[1].shape));
}

Candidates window_candidates(const Driver& driver, const ops::Step& step) {
  const Capabilities& device = driver.capabilities;
  const Dims& kernel = step.geometry()->kernel;
  const Channels channels(step);
  const int last = kernel.size() - 1;
  const int64_t most_lanes = step.outputs[0].strides[1] != 1 && channels.is_depthwise()
                                 ? 1
                                 : std::gcd<int64_t>(channels.is_depthwise() ? step.extents[1] : channels.outputs,
                                                     std::clamp(16 / size_of(step.sources[0].dtype), 1, 8));
  Candidates candidates;
  for (int lanes = 1; lanes <= most_lanes; lanes *= 2)
    for (const int64_t height : {1, 2, 4, 7, 8})
      for (const int64_t width : {1, 2, 4, 7, 8, 14}) {
        Patch patch{lanes, Dims::filled(last + 1, 1), Dims::filled(last + 1, 1), std::min(device.max_threads, 128)};
        if (height > 1 && (last == 0 || kernel[last - 1] > 16 || height > step.extents[last + 1])) continue;
        patch.outputs[last] = width;
        if (kernel[last] <= 16) patch.unrolled[last] = kernel[last];
        if (height > 1 || (last > 0 && !device.is_cpu && kernel[last - 1] * kernel[last] <= 9))
          patch.outputs[last - 1] = height, patch.unrolled[last - 1] = kernel[last - 1];
        const int64_t held = lanes * height * width,
                      work = held * (element_count(patch.unrolled) + step.formula.cost());
        if (held > 1 && (held > 64 || width > step.extents[last + 2] || work > (device.is_cpu ? 128 : 3600))) continue;
        candidates.push_back({text("lanes={} patch={}x{}", lanes, height, width), cost_of(device, step, patch),
                              [&driver, &step, patch](Routine& routine) {
                                routine.launches.push_back(WindowWriter(driver, step, patch).write());
                              }});
      }
  return candidates;
}

}  // namespace kiln::gpu
