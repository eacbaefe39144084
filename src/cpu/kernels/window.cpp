#include "cpu/kernels/window.hpp"

#include <numeric>

#include "base/errors.hpp"
#include "cpu/kernels/arithmetic.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/window_kernel.hpp"

namespace kiln::cpu {
namespace {

using Spec = WindowKernelSpec;

class WindowRoutine final : public TaskRoutine {
 public:
  WindowRoutine(const ops::Step& step, int threads)
      : geometry_(*step.geometry()),
        source_(step.sources[0]),
        extents_(step.extents),
        first_stream_(first_stream(step)),
        last_(geometry_.kernel.size() - 1),
        lines_(without(subrange(extents_, 0, last_ + 2), 2U)) {
    const int line_axis = last_ + 2;
    spec_.type = source_.dtype, spec_.zero_point = source_.zero_point;
    spec_.channel_lanes = has_channel_lanes(step);
    if (const auto* pooling = step.as<ops::Pooling>())
      spec_.reducer = pooling->reducer;
    else
      spec_.group = static_cast<int>(step.sources[1].shape[1]);
    spec_.channels = spec_.channel_lanes ? extents_[1] : 0;
    spec_.weights_pitch = spec_.group ? window_weights_pitch(extents_[1], spec_.word_bytes()) : 0;
    spec_.stride = geometry_.strides[last_];
    spec_.dilation = geometry_.dilations[last_];
    spec_.pixel_stride = source_.strides[line_axis];
    spec_.epilogue = spec_.channel_lanes ? Epilogue::of(step, line_axis, 1)
                                         : Epilogue::of(step, unrolls_lines() ? line_axis - 1 : -1, line_axis);
    for (int axis = 0; axis <= last_; ++axis)
      if (axis == last_
              ? geometry_.kernel[axis] > most_unrolled_taps
              : (geometry_.kernel[axis] > 1 || needs_clipping(axis)) && !(unrolls_lines() && axis == last_ - 1))
        looped_axes_.push_back(axis);
    spec_.tap_loops = looped_axes_.size();
    spec_.long_sums = is_float(spec_.type) && spec_.reducer == expr::Reducer::sum &&
                      element_count(geometry_.kernel) * std::max(spec_.group, 1) > 2 * Spec::terms_a_stretch;
    if (last_ > 0 && geometry_.strides[last_ - 1] == 1 && !unrolls_lines())
      line_spacing_ = geometry_.dilations[last_ - 1];

    // Over the extents, in bytes. The source moves by the stride for each output.
    steps_ = stream_steps(step);
    steps_.insert(steps_.begin(), {in_bytes(source_.strides, source_.dtype),
                                   replaced(Dims::filled(extents_.size(), 0), 2U, spec_.word_bytes())});
    for (int axis = 0; axis <= last_; ++axis) steps_[Spec::source][axis + 2] *= geometry_.strides[axis];

    choose_band();
    choose_segments();
    choose_prefetch();
    spec_.epilogue.bypasses_cache = step.may_bypass_cache && spec_.channel_lanes &&
                                    spec_.block_vectors * machine().vector_bytes % cache_line == 0 &&
                                    step.outputs[0].strides[1] == 1 && spec_.channels * float_bytes % cache_line == 0;
    make_kernels();
    choose_tasks(threads);
    works_in_place = !spec_.epilogue.bypasses_cache;
  }

  void run_task(int64_t task, const Pointer* operands, Pointer) const override {
    const Range blocks = part_of(blocks_, block_parts_, task % block_parts_);
    const Range channels =
        spec_.channel_lanes ? Range{0, 1} : part_of(extents_[1], channel_parts_, task / block_parts_ % channel_parts_);
    const Range lines = part_of(element_count(lines_), line_parts_, task / block_parts_ / channel_parts_);
    int64_t arguments[max_arguments];
    for (int64_t index = 0, first = 0; index < std::ssize(repeats_); first += repeats_[index++])
      arguments[Spec::first_segment + index] =
          std::min(first + repeats_[index], blocks.end) - std::max(first, blocks.first);
    const int line_axis = last_ == 0 ? 0 : last_ + 1;  // The axis along which lines follow one another.
    for (size_t i = 0; i < steps_.size(); ++i) {
      arguments[spec_.outer_step(i, 0)] = steps_[i][1];
      arguments[spec_.outer_step(i, 1)] = steps_[i][line_axis] * line_spacing_;
    }

    // Planes go through the cache a few at a time, since their first and last lines are separate calls.
    const int64_t plane_bytes = element_count(subrange(source_.shape, 2, last_ + 3)) * size_of(source_.dtype);
    const int64_t batch = std::max<int64_t>(machine().l1_bytes / 4 / plane_bytes, 1);
    for (int64_t channel = channels.first; channel < channels.end; channel += batch) {
      arguments[Spec::first_outer_count] = std::min(batch, channels.end - channel);
      for (int64_t line = lines.first, run = 0; line < lines.end; line += run) {
        Dims index = index_at(line, lines_);
        index.insert(1, channel);
        index.push_back(blocks.first * block_outputs_);
        const size_t kind = std::ranges::upper_bound(band_ends_, index[line_axis]) - band_ends_.begin();
        run = std::min(lines.end - line, band_ends_.empty() ? like_lines(line_axis, index[line_axis])
                                                            : band_ends_[kind] - index[line_axis]);
        if (spec_.channel_lanes) run = ceil_div(run, ceil_div(run, band_ * line_spacing_));
        for (int64_t phase = 0; phase < std::min(run, line_spacing_); ++phase, ++index[line_axis]) {
          arguments[Spec::first_outer_count + 1] = ceil_div(run - phase, line_spacing_);
          for (size_t i = 0; i < steps_.size(); ++i)
            arguments[spec_.address(i)] =
                operands[i < Spec::first_stream ? i : first_stream_ + i - Spec::first_stream] +
                offset_of(index, steps_[i]);
          set_taps(index, arguments);
          (*kernels_[kind])(arguments);
        }
      }
    }
  }

  std::string plan() const override {
    return text("vectors of {}, blocks of {} pixels", spec_.channel_lanes ? "channels" : "pixels", block_outputs_);
  }

 private:
  static constexpr int max_arguments = Spec::first_segment + 4 * most_unrolled_taps + 4 + 3 * graph::max_operands;

  int64_t touched_bytes() const {
    return distinct_bytes(source_, source_.shape) + element_count(extents_) * size_of(source_.dtype);
  }

  /// Prefetches slow down what is in the last cache already, and most where there is little else to do for a load.
  bool is_streamed() const {
    return touched_bytes() > machine().l3_bytes / (geometry_.kernel[last_] <= 2 * spec_.stride ? 4 : 6);
  }

  Range taps_of(int axis, int64_t output) const {
    const auto [first, end] = geometry_.taps_inside(axis, output, 0, source_.shape[axis + 2]);
    return {first, end};
  }
  bool needs_clipping(int axis) const {
    return taps_of(axis, 0).size() == 0 || taps_of(axis, extents_[axis + 2] - 1).size() == 0;
  }

  /// How many lines from this one on have the same taps.
  int64_t like_lines(int line_axis, int64_t line) const {
    if (line_axis == 0) return extents_[0] - line;
    const int axis = line_axis - 2;
    if (taps_of(axis, line).size() < geometry_.kernel[axis]) return 1;
    const int64_t room = source_.shape[line_axis] - 1 - geometry_.source_index(axis, line, geometry_.kernel[axis] - 1);
    return std::min(room / geometry_.strides[axis] + 1, extents_[line_axis] - line);
  }

  void set_taps(const Dims& index, int64_t* arguments) const {
    arguments[Spec::lookahead] = lookahead_;
    int64_t weights_step = spec_.group * spec_.weights_pitch * spec_.word_bytes();
    for (int axis = last_, loop = spec_.tap_loops - 1; axis >= 0; weights_step *= geometry_.kernel[axis--]) {
      const int64_t pixel_step = source_.strides[axis + 2] * size_of(source_.dtype);
      arguments[spec_.address(Spec::source)] -= geometry_.pad_before[axis] * pixel_step;
      if (loop < 0 || looped_axes_[loop] != axis) continue;
      const Range taps = taps_of(axis, index[axis + 2]);
      arguments[Spec::tap_argument(loop, Spec::tap_count)] = taps.size();
      const int64_t source_step = geometry_.dilations[axis] * pixel_step;
      arguments[Spec::tap_argument(loop, Spec::source_step)] = source_step;
      arguments[Spec::tap_argument(loop, Spec::weights_step)] = weights_step;
      arguments[spec_.address(Spec::source)] += taps.first * source_step;
      arguments[spec_.address(Spec::weights)] += taps.first * weights_step;
      arguments[Spec::lookahead] -= taps.first * source_step;
      --loop;
    }
  }

  /// How many outputs a block may have if its lines are to stay in the first cache, of which pixels that are a round
  /// number of bytes apart can use only a part.
  int64_t cached_pixels() const {
    constexpr int64_t way_bytes = 4096;
    const int64_t lines =
        machine().l1_bytes / std::max(std::gcd(spec_.pixel_stride * spec_.word_bytes(), way_bytes), cache_line);
    const int64_t pixels =
        lines / 2 / (geometry_.kernel[last_ - 1] + 1) - (geometry_.kernel[last_] - 1) * spec_.dilation;
    return std::max<int64_t>(pixels / spec_.stride, 4);
  }

  /// With few taps to reuse each load, memory sets the pace, and it is quicker in longer runs of channels.
  int64_t run_bytes(int64_t reuse) const {
    if (reuse <= 2) return 4 * cache_line / reuse;
    if (reuse <= 4) return last_ > 0 || touched_bytes() <= 2 * machine().l2_bytes ? cache_line : 2 * cache_line;
    // Pixels that share a few sets of the cache are evicted before the other half of their lines is read.
    const bool collides = last_ > 0 && spec_.group == 1 && spec_.pixel_stride % 128 == 0;
    return is_streamed() || collides ? cache_line : 1;
  }

  int64_t line_bytes() const { return source_.shape.back() * spec_.channels * size_of(source_.dtype); }

  /// Where a band's lines are prefetched, two bands share the second cache.
  void choose_band() {
    if (last_ == 0 || !spec_.channel_lanes || geometry_.kernel[last_ - 1] <= geometry_.strides[last_ - 1]) return;
    const int64_t lines = machine().l2_bytes / 4 / (line_bytes() * geometry_.strides[last_ - 1]);
    band_ = std::clamp<int64_t>(lines, is_streamed() ? 2 : 4, is_streamed() ? 8 : 16);
  }

  void choose_segments() {
    const int64_t width = extents_.back(), registers = machine().vector_registers;
    const int64_t taps = geometry_.kernel[last_] > most_unrolled_taps ? 1 : geometry_.kernel[last_];
    const int64_t pixels_a_vector = spec_.channel_lanes ? 1 : spec_.lanes(), vectors = ceil_div(width, pixels_a_vector);
    const int64_t reuse = ceil_div(taps, spec_.stride) * std::max(spec_.group, 1);
    // Where each load is reused often, a miss matters little.
    const int64_t most_pixels = spec_.channel_lanes && last_ > 0 && reuse <= 4 ? cached_pixels() : registers;
    if (spec_.channel_lanes) {
      // A block that has to be short is wide instead.
      const int64_t fitting = reuse > 4 ? 1 : std::min<int64_t>(registers * 3 / 4 / std::min(most_pixels, width), 8);
      const int64_t least = std::min<int64_t>(ceil_div(run_bytes(reuse), machine().vector_bytes), 4);
      spec_.block_vectors =
          static_cast<int>(std::min(std::max(fitting, least), ceil_div(spec_.channels, spec_.lanes())));
    }
    const int64_t room = spec_.block_vectors > 1              ? registers
                         : spec_.channel_lanes && spec_.group ? registers - 1 - std::min(taps, registers / 2 - 1)
                         : unrolls_lines()                    ? registers / 4
                                                              : registers / 2;
    const int64_t most = std::clamp<int64_t>(std::min(room, registers * 3 / 4) / spec_.block_vectors, 1, most_pixels);
    block_outputs_ = ceil_div(vectors, ceil_div(vectors, most)) * pixels_a_vector;
    blocks_ = ceil_div(width, block_outputs_);
    std::tie(spec_.segments, repeats_) = segments_along(last_, block_outputs_, taps);
  }

  /// The kinds of block along an axis, and how many of each follow one another.
  std::pair<std::vector<Spec::Segment>, std::vector<int64_t>> segments_along(int axis, int64_t block,
                                                                             int64_t taps) const {
    std::vector<Spec::Segment> segments;
    std::vector<int64_t> repeats;
    Spec::Segment segment;
    for (int64_t first = 0; first < extents_[axis + 2]; first += block) {
      segment.outputs = std::min(block, extents_[axis + 2] - first);
      segment.inside.clear();
      for (int64_t tap = 0; tap < taps; ++tap) {
        const auto outputs_below = [&](int64_t index) {
          return std::clamp<int64_t>(
              ceil_div(index - geometry_.source_index(axis, first, tap), geometry_.strides[axis]), 0, segment.outputs);
        };
        segment.inside.push_back({outputs_below(0), outputs_below(source_.shape[axis + 2])});
      }
      if (segments.empty() || segments.back() != segment) {
        segments.push_back(segment);
        repeats.push_back(0);
      }
      ++repeats.back();
    }
    return {segments, repeats};
  }

  /// Whether a block of pixels spans several lines. That pays for sums over small windows that overlap.
  bool unrolls_lines() const {
    return !spec_.channel_lanes && spec_.reducer == expr::Reducer::sum && last_ > 0 &&
           geometry_.kernel[last_] <= most_unrolled_taps &&
           geometry_.kernel[last_ - 1] > geometry_.strides[last_ - 1] &&
           geometry_.kernel[last_ - 1] * geometry_.kernel[last_] <= 49 &&
           element_count(geometry_.kernel) <= 2 * Spec::terms_a_stretch;
  }

  void make_kernels() {
    if (!unrolls_lines()) return kernels_.push_back(window_kernel(spec_));
    const int axis = last_ - 1;
    const int64_t vectors = ceil_div(block_outputs_, spec_.lanes()), height = extents_[axis + 2];
    constexpr int64_t most_terms = 1000;  // Of a block, whose code should stay in the cache.
    const int64_t affordable = most_terms / (vectors * geometry_.kernel[axis] * geometry_.kernel[last_]);
    const int64_t most =
        std::clamp<int64_t>(std::min((machine().vector_registers - 3) / vectors - 1, affordable), 1, 16);
    const int64_t lines = ceil_div(height, ceil_div(height, most));
    lines_.back() = ceil_div(height, lines);
    for (Dims& steps : steps_) steps[axis + 2] *= lines;
    spec_.line_stride = geometry_.strides[axis];
    spec_.line_dilation = geometry_.dilations[axis];
    spec_.line_pitch = source_.strides[axis + 2];
    if (touched_bytes() > 4 * machine().l2_bytes && spec_.pixel_stride == 1 &&
        spec_.epilogue.streams.back().lane_stride == 1)
      spec_.band_lookahead = machine().l1_bytes / 4;
    const auto [bands, repeats] = segments_along(axis, lines, geometry_.kernel[axis]);
    std::partial_sum(repeats.begin(), repeats.end(), std::back_inserter(band_ends_));
    for (const Spec::Segment& band : bands) {
      spec_.band = band;
      kernels_.push_back(window_kernel(spec_));
    }
  }

  /// An image asks for the lines that the next band of outputs adds. A single line asks for the next block's pixels.
  void choose_prefetch() {
    const int64_t line_stride = last_ > 0 ? geometry_.strides[last_ - 1] : 1;
    if (!spec_.channel_lanes || spec_.pixel_stride != spec_.channels || spec_.stride >= geometry_.kernel[last_] ||
        line_stride > 4)
      return;
    // Where loads set the pace, asking twice costs more than it gains unless the lines come from memory.
    const bool has_time = element_count(geometry_.kernel) * spec_.group >= 15;
    if (!is_streamed() && !(has_time && touched_bytes() > 4 * machine().l2_bytes)) return;
    spec_.prefetched_pixels = spec_.stride * line_stride;
    for (int64_t axis : looped_axes_) spec_.turns *= geometry_.kernel[axis];
    for (int axis = 0; axis <= last_; ++axis) {
      const int64_t reach = (geometry_.kernel[axis] - 1) * geometry_.dilations[axis];
      const int64_t pixels =
          last_ == 0      ? reach + block_outputs_ * spec_.stride
          : axis == last_ ? geometry_.pad_before[axis]
                          : reach + (axis == last_ - 1 ? line_spacing_ + (band_ - 1) * line_spacing_ * line_stride : 0);
      lookahead_ += pixels * source_.strides[axis + 2] * size_of(source_.dtype);
    }
  }

  void choose_tasks(int threads) {
    const double vectors = static_cast<double>(element_count(extents_)) / spec_.lanes();
    int64_t wanted = wanted_tasks(
        vectors * (3 + 0.6 * static_cast<double>(element_count(geometry_.kernel) * std::max(spec_.group, 1))), threads);
    const int64_t lines = element_count(lines_);
    // Tasks keep their bands whole, unless that would leave threads idle.
    if (spec_.channel_lanes && last_ > 0) wanted = std::min(wanted, round_up(ceil_div(lines, band_), threads));
    line_parts_ = spec_.channel_lanes ? std::min(lines, wanted) : extents_[0];
    if (!spec_.channel_lanes) channel_parts_ = std::min(extents_[1], ceil_div(wanted, line_parts_));
    line_parts_ = std::clamp(ceil_div(wanted, channel_parts_), line_parts_, lines);
    // Wide lines are cut, so that those under the window stay in the second cache until their last use.
    const bool slides_down = spec_.channel_lanes && last_ > 0 && geometry_.strides[last_ - 1] == 1;
    const int64_t window_bytes = slides_down ? (geometry_.kernel[last_ - 1] + 2 * band_) * line_bytes() : 0;
    const int64_t strips =
        std::min(ceil_div(window_bytes, machine().l2_bytes / 2), extents_.back() / (3 * geometry_.kernel[last_]));
    block_parts_ = std::min(blocks_, std::max(strips, ceil_div(wanted, line_parts_ * channel_parts_)));
    tasks = line_parts_ * channel_parts_ * block_parts_;
    threaded = wanted > 1;
  }

  const ops::Geometry geometry_;
  const ops::Source source_;
  const Dims extents_;
  const size_t first_stream_;
  const int last_;  ///< Of the sliding axes.
  Dims lines_;      ///< The batch, and the spatial axes but the last. An unrolled band counts as one line.
  Spec spec_;
  std::vector<KernelPointer> kernels_;
  std::vector<int64_t> band_ends_;  ///< Where lines are unrolled, the end of the bands that each kernel serves.
  Dims looped_axes_;
  std::vector<Dims> steps_;
  std::vector<int64_t> repeats_;  ///< The blocks in each segment.
  int64_t line_spacing_ = 1;      ///< Lines a dilation apart read the same lines, so they are done one after another.
  int64_t band_ =
      1;  ///< How many lines a block of channels goes down, while those that they share are in the first cache.
  int64_t lookahead_ = 0, block_outputs_ = 0, blocks_ = 0;
  int64_t line_parts_ = 1, channel_parts_ = 1, block_parts_ = 1;
};

}  // namespace

bool is_window(const ops::Step& step) { return step.as<ops::Pooling>() || has_small_groups(step); }

bool has_channel_lanes(const ops::Step& step) {
  const bool grouped = step.as<ops::Convolution>() && step.sources[1].shape[1] > 1;
  return grouped || (step.extents[1] > 1 && step.sources[0].strides[1] == 1);
}

std::unique_ptr<TaskRoutine> make_window(const ops::Step& step, int threads) {
  return std::make_unique<WindowRoutine>(step, threads);
}

}  // namespace kiln::cpu
