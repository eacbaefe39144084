#include "cpu/kernels/window_kernel.hpp"

#include <deque>
#include <map>
#include <numeric>

namespace kiln::cpu {
namespace {

using expr::Op;
using Spec = WindowKernelSpec;
using Pointers = std::vector<Reg>;

constexpr int64_t least_output_lookahead = 2048;

class Generator {
 public:
  Generator(Builder& builder, const Spec& spec)
      : b_(builder),
        spec_(spec),
        lanes_(spec.lanes()),
        type_(expr::compute_type(spec.type)),
        element_bytes_(size_of(spec.type)),
        accumulator_(builder, spec.reducer, type_) {}

  void run() {
    Pointers pointers;
    for (size_t i = 0; i < Spec::first_stream + spec_.epilogue.streams.size(); ++i)
      pointers.push_back(b_.argument(spec_.address(i)));
    outer_loop(0, pointers);
  }

 private:
  /// Loops with its own copies of the pointers that move. `step(i)` gives each one's bytes, or no register.
  template <class Step, class Body>
  Pointers walk(Reg count, Pointers pointers, const Step& step, const Body& body) {
    for (size_t i = 0; i < pointers.size(); ++i)
      if (step(i)) pointers[i] = b_.variable(pointers[i]);
    b_.loop(count, [&] {
      body(pointers);
      for (size_t i = 0; i < pointers.size(); ++i)
        if (step(i)) b_.advance(pointers[i], step(i));
    });
    return pointers;
  }
  Reg bytes(int64_t count) { return count ? b_.scalar(count) : Reg{}; }
  const Stream& stream(size_t operand) const { return spec_.epilogue.streams[operand - Spec::first_stream]; }

  void outer_loop(int level, const Pointers& start) {
    if (level == Spec::outer_loops || spec_.channel_lanes) return line(start);
    walk(
        b_.argument(Spec::first_outer_count + level), start,
        [&](size_t i) { return b_.argument(spec_.outer_step(i, level)); },
        [&](const Pointers& pointers) { outer_loop(level + 1, pointers); });
  }

  void line(Pointers pointers) {
    if (spec_.prefetched_pixels)
      ahead_ = b_.variable(b_.scalar_op(Op::add, pointers[Spec::source], b_.argument(Spec::lookahead)));
    for (int index = 0; index < std::ssize(spec_.segments); ++index) {
      const Spec::Segment& segment = spec_.segments[index];
      const auto step = [&](size_t i) {
        if (i < Spec::first_stream)
          return bytes(i == Spec::source ? segment.outputs * spec_.stride * spec_.pixel_stride * element_bytes_ : 0);
        return bytes(segment.outputs * (spec_.channel_lanes ? stream(i).row_bytes() : stream(i).lane_bytes()));
      };
      pointers = walk(b_.argument(Spec::first_segment + index), pointers, step,
                      [&](const Pointers& at) { over_channels(segment, at); });
    }
  }

  void over_channels(const Spec::Segment& segment, Pointers pointers) {
    if (!spec_.channel_lanes) return block(segment, pointers, lanes_);
    const int width = spec_.block_vectors * lanes_;
    const auto step = [&](size_t i) {
      return bytes(width * (i == Spec::source    ? element_bytes_
                            : i == Spec::weights ? spec_.word_bytes()
                                                 : stream(i).lane_bytes()));
    };
    const Stream& output = spec_.epilogue.streams.back();
    const bool prefetches_output = ahead_ && !spec_.epilogue.bypasses_cache && output.row_stride == spec_.channels;
    const Reg next_output = prefetches_output
                                ? b_.variable(b_.offset(pointers.back(), std::max(segment.outputs * output.row_bytes(),
                                                                                  least_output_lookahead)))
                                : Reg{};
    const auto visit = [&](const Pointers& at, int channels) {
      // Two more pointers, which may be missing, go down the lines with the source's and the output's.
      const int64_t fetched[] = {segment.outputs * spec_.prefetched_pixels * channels * element_bytes_,
                                 segment.outputs * channels * size_of(output.dtype)};
      const size_t count = at.size();
      Pointers all = at;
      all.insert(all.end(), {ahead_, next_output});
      const auto line_step = [&](size_t i) {
        return all[i] && i != Spec::weights ? b_.argument(spec_.outer_step(i < count    ? i
                                                                           : i == count ? size_t{Spec::source}
                                                                                        : count - 1,
                                                                           1))
                                            : Reg{};
      };
      const auto one_line = [&](const Pointers& line) {
        fetches_.clear();
        for (size_t i : {0, 1})
          if (line[count + i])
            fetches_.emplace_back(b_.variable(line[count + i]), ceil_div(fetched[i], spec_.turns * cache_line));
        block(segment, {line.begin(), line.end() - 2}, channels);
      };
      walk(b_.argument(Spec::first_outer_count + 1), all, line_step, one_line);
      for (size_t i : {0, 1})
        if (all[count + i]) b_.advance(all[count + i], fetched[i]);
    };
    if (spec_.channels >= width)
      pointers = walk(b_.scalar(spec_.channels / width), pointers, step, [&](const Pointers& at) { visit(at, width); });
    if (spec_.channels % width) visit(pointers, static_cast<int>(spec_.channels % width));
  }

  void block(const Spec::Segment& segment, const Pointers& pointers, int channels) {
    const int64_t pixels_a_vector = spec_.channel_lanes ? 1 : lanes_;
    std::vector<Epilogue::Slot> slots;
    for (int channel = 0; channel < channels; channel += lanes_)
      for (int64_t pixel = 0; pixel < segment.outputs; pixel += pixels_a_vector) {
        const auto lanes = static_cast<int>(
            std::min<int64_t>(lanes_, spec_.channel_lanes ? channels - channel : segment.outputs - pixel));
        for (int64_t line = 0; line < spec_.band.outputs; ++line)
          slots.push_back(
              {accumulator_.start(), spec_.channel_lanes ? pixel : line, spec_.channel_lanes ? channel : pixel, lanes});
      }
    const auto take_taps = [&](const Pointers& at) {
      if (!spec_.channel_lanes) return taps_over_pixels(segment, slots, at, pointers.back());
      for (const auto& [pointer, lines] : fetches_)
        for (int64_t line = 0; line < lines; ++line) unfetched_.push_front({pointer, line * cache_line});
      int64_t takes = 0;
      for (const Range& outputs : segment.inside)
        takes += outputs.size() * ceil_div(channels, lanes_) * std::max(spec_.group, 1);
      fetches_a_take_ = static_cast<double>(unfetched_.size()) / static_cast<double>(std::max<int64_t>(takes, 1));
      for (int member = 0; member < std::max(spec_.group, 1); ++member)
        for (size_t first = 0; first < slots.size(); first += segment.outputs)
          taps_over_channels(segment, std::span(slots).subspan(first, segment.outputs), at, member);
      fetch(static_cast<double>(unfetched_.size()));
      for (const auto& [pointer, lines] : fetches_) b_.advance(pointer, lines * cache_line);
    };
    const Pointers start = {pointers[Spec::source], pointers[Spec::weights]};
    if (spec_.long_sums)
      sum_in_stretches(slots, std::ssize(segment.inside) * std::max(spec_.group, 1), start, take_taps);
    else if (spec_.reducer == expr::Reducer::max && type_ == f32 && spec_.channel_lanes &&
             std::ssize(segment.inside) > 2)
      maximum_in_two_tries(slots, start, take_taps);
    else
      tap_loop(0, start, take_taps);
    std::ranges::stable_sort(slots, {}, &Epilogue::Slot::row);  // Whole lines are stored together.
    spec_.epilogue.emit(b_, std::span(pointers).subspan(Spec::first_stream), slots);
  }

  /// A maximum that keeps NaNs takes three instructions. So the first try may drop them, but adds up what it loads,
  /// and only if that is NaN is there a second.
  void maximum_in_two_tries(std::span<const Epilogue::Slot> slots, const Pointers& start,
                            const std::function<void(const Pointers&)>& body) {
    const Accumulator sum(b_, expr::Reducer::sum, f32);
    witnesses_ = {sum.start(), sum.start()};
    tap_loop(0, start, body);
    const Reg total = sum.across_lanes(sum.combined(witnesses_[0], witnesses_[1]), lanes_);
    witnesses_ = {};
    const Reg is_number = b_.first_lane(b_.op(Op::equal, boolean, total, total));
    b_.when(b_.offset(is_number, 1), [&] {  // True is -1.
      for (const Epilogue::Slot& slot : slots) b_.assign(slot.value, accumulator_.identity());
      tap_loop(0, start, body);
    });
  }
  void witness(Reg x) {
    if (witnesses_[0]) b_.update(witnesses_[0], Op::add, witnesses_[0], x);
    std::swap(witnesses_[0], witnesses_[1]);
  }

  void sum_in_stretches(std::span<const Epilogue::Slot> slots, int64_t terms_a_turn, const Pointers& start,
                        const std::function<void(const Pointers&)>& body) {
    const Reg totals = b_.local_memory(static_cast<int>(slots.size()) * machine().vector_bytes),
              zero = accumulator_.identity();
    const auto total = [&](size_t slot) {
      return Address{totals, static_cast<int64_t>(slot) * machine().vector_bytes};
    };
    const auto sum = [&](size_t slot) {
      return b_.op(Op::add, type_, slots[slot].value, b_.load(type_, total(slot), lanes_));
    };
    for (size_t slot = 0; slot < slots.size(); ++slot) b_.store(type_, total(slot), zero, lanes_);
    const Reg fresh = b_.scalar(1 - Spec::terms_a_stretch), excess = b_.variable(fresh);
    tap_loop(0, start, [&](const Pointers& at) {
      body(at);
      b_.advance(excess, terms_a_turn);
      b_.when(excess, [&] {
        for (size_t slot = 0; slot < slots.size(); ++slot) {
          b_.store(type_, total(slot), sum(slot), lanes_);
          b_.assign(slots[slot].value, zero);
        }
        b_.assign(excess, fresh);
      });
    });
    for (size_t slot = 0; slot < slots.size(); ++slot) b_.assign(slots[slot].value, sum(slot));
  }

  void tap_loop(int level, const Pointers& start, const std::function<void(const Pointers&)>& body) {
    if (level == spec_.tap_loops) return body(start);
    const auto step = [&](size_t i) {
      return i == Spec::weights && !spec_.group
                 ? Reg{}
                 : b_.argument(Spec::tap_argument(level, i == Spec::source ? Spec::source_step : Spec::weights_step));
    };
    walk(b_.argument(Spec::tap_argument(level, Spec::tap_count)), start, step,
         [&](const Pointers& at) { tap_loop(level + 1, at, body); });
  }

  Address source_at(const Pointers& at, int64_t index) const {
    return {at[Spec::source], index * spec_.pixel_stride * element_bytes_};
  }
  Address weights_at(const Pointers& at, int64_t tap, int member) const {
    return {at[Spec::weights], (tap * spec_.group + member) * spec_.weights_pitch * spec_.word_bytes()};
  }
  /// Prefetches go out evenly among the arithmetic: the hardware drops those of a burst.
  void fetch(double lines) {
    for (owed_ += lines; owed_ >= 1 && !unfetched_.empty(); --owed_, unfetched_.pop_back())
      b_.prefetch(unfetched_.back(), 2);
    if (unfetched_.empty()) owed_ = 0;
  }
  Reg centred(Reg x) {
    return spec_.zero_point ? b_.op(Op::sub, s32, x, b_.constant(s32, static_cast<uint32_t>(spec_.zero_point))) : x;
  }
  void take(Reg state, Reg x, Reg weight) {
    fetch(fetches_a_take_);
    if (weight && type_ == s32)
      b_.dot(state, s16, weight, s16, x);
    else if (weight)
      b_.update(state, Op::fma, weight, x, state);
    else if (witnesses_[0])
      b_.update(state, Op::max, x, state);
    else
      accumulator_.add(state, x);
  }

  /// A few taps' weights wait in registers while each input is loaded once and serves every output that it reaches.
  void taps_over_channels(const Spec::Segment& segment, std::span<const Epilogue::Slot> slots, const Pointers& at,
                          int member) {
    const int64_t taps = std::ssize(segment.inside),
                  room = std::max<int64_t>(machine().vector_registers - std::ssize(slots) * spec_.block_vectors - 1, 1);
    const int64_t batch = spec_.group ? ceil_div(taps, ceil_div(taps, room)) : taps;
    const int channels = slots[0].lanes;
    const int64_t channel = slots[0].first_lane;
    std::vector<int> same_member(lanes_);
    for (int lane = 0; lane < lanes_ && spec_.group; ++lane)
      same_member[lane] = lane / spec_.group * spec_.group + member;

    for (int64_t first = 0; first < taps; first += batch) {
      std::map<int64_t, std::vector<std::pair<Reg, Reg>>> uses;
      for (int64_t tap = first; tap < std::min(first + batch, taps); ++tap) {
        const Reg weight =
            spec_.group ? b_.load(type_, weights_at(at, tap, member) + channel * spec_.word_bytes(), channels) : Reg{};
        for (int64_t output = segment.inside[tap].first; output < segment.inside[tap].end; ++output)
          uses[output * spec_.stride + tap * spec_.dilation].emplace_back(slots[output].value, weight);
      }
      for (const auto& [index, users] : uses) {
        const Address address = source_at(at, index) + channel * element_bytes_;
        Reg x = centred(spec_.group == lanes_ ? b_.broadcast(spec_.type, address + member * element_bytes_)
                                              : b_.load(spec_.type, address, channels));
        witness(x);
        if (spec_.group > 1 && spec_.group < lanes_) x = b_.shuffle(x, same_member);
        for (const auto& [state, weight] : users) take(state, x, weight);
      }
    }
  }

  Reg load_pixels(Address address, int count) {
    if (spec_.stride != 2 || spec_.pixel_stride != 1 || 2 * count <= lanes_)
      return load(b_, {spec_.type, address, count, spec_.stride * spec_.pixel_stride});
    // Every other pixel: the first vector has the first ones in its even lanes, and the last the rest in its odd lanes.
    const int last_start = 2 * count - 1 - lanes_;
    std::vector<uint64_t> is_even(lanes_);
    std::vector<int> order(count);
    for (int lane = 0; lane < lanes_; lane += 2) is_even[lane] = 0xffffffff;
    for (int i = 0; i < count; ++i) order[i] = 2 * i < lanes_ ? 2 * i : 2 * i - last_start;
    const Reg first = b_.load(spec_.type, address, lanes_),
              last = b_.load(spec_.type, address + last_start * element_bytes_, lanes_);
    return b_.shuffle(b_.op(Op::select, type_, b_.constant_lanes(s32, is_even), first, last), order);
  }

  /// What one tap of a line gives to a vector of outputs. No register if that lies wholly in the padding.
  Reg load_tap(const Spec::Segment& segment, const Epilogue::Slot& slot, const Pointers& at, int64_t line,
               int64_t tap) {
    const auto lane_of = [&](int64_t output) {
      return static_cast<int>(std::clamp<int64_t>(output - slot.first_lane, 0, slot.lanes));
    };
    const int first = lane_of(segment.inside[tap].first), end = lane_of(segment.inside[tap].end);
    if (first >= end) return {};
    const Address address = source_at(at, (slot.first_lane + first) * spec_.stride + tap * spec_.dilation);
    Reg x = centred(load_pixels(address + line * spec_.line_pitch * element_bytes_, end - first));
    if (first > 0) {
      std::vector<int> shifted(lanes_);
      std::iota(shifted.begin() + first, shifted.end(), 0);
      x = b_.shuffle(x, shifted);
    }
    return end - first < slot.lanes ? keep_lanes(b_, type_, x, first, end, accumulator_.identity()) : x;
  }

  /// Each line of the source is loaded once for each tap along it, and serves every line of the band that it reaches.
  void taps_over_pixels(const Spec::Segment& segment, const std::vector<Epilogue::Slot>& slots, const Pointers& at,
                        Reg output) {
    const Spec::Segment& band = spec_.band;
    const int64_t taps = std::ssize(segment.inside), vectors = std::ssize(slots) / band.outputs;
    std::map<int64_t, std::vector<std::pair<int64_t, int64_t>>> uses;
    for (int64_t tap = 0; tap < std::ssize(band.inside); ++tap)
      for (int64_t output = band.inside[tap].first; output < band.inside[tap].end; ++output)
        uses[output * spec_.line_stride + tap * spec_.line_dilation].emplace_back(output, tap);
    const auto prefetch = [&](Address start, int64_t bytes) {
      for (int64_t done = 0; spec_.band_lookahead && done < bytes; done += cache_line)
        b_.prefetch(start + (spec_.band_lookahead + done), 2);
    };
    const Stream& stored = spec_.epilogue.streams.back();
    for (const auto& [line, users] : uses)
      for (int64_t tap = 0; tap < taps; ++tap) {
        if (tap == 0)
          prefetch(source_at(at, 0) + line * spec_.line_pitch * element_bytes_,
                   segment.outputs * spec_.stride * spec_.pixel_stride * element_bytes_);
        if (tap + 1 == taps && users.back().second + 1 == std::ssize(band.inside))
          prefetch({output, users.back().first * stored.row_bytes()}, segment.outputs * stored.lane_bytes());
        std::vector<Reg> loaded(vectors);
        for (const auto& [row, line_tap] : users) {
          const Reg weight = spec_.group ? b_.broadcast(type_, weights_at(at, line_tap * taps + tap, 0)) : Reg{};
          for (int64_t vector = 0; vector < vectors; ++vector) {
            const Epilogue::Slot& slot = slots[vector * band.outputs + row];
            if (!loaded[vector]) loaded[vector] = load_tap(segment, slot, at, line, tap);
            if (loaded[vector]) take(slot.value, loaded[vector], weight);
          }
        }
      }
  }

  Builder& b_;
  const Spec& spec_;
  const int lanes_;
  const DType type_;
  const int64_t element_bytes_;
  const Accumulator accumulator_;
  Reg ahead_;
  std::array<Reg, 2> witnesses_;                  ///< Sums of what a first try has loaded.
  std::vector<std::pair<Reg, int64_t>> fetches_;  ///< The lines to fetch in each turn of the block's loops over taps.
  std::deque<Address> unfetched_;
  double fetches_a_take_ = 0, owed_ = 0;
};

}  // namespace

KernelPointer window_kernel(const Spec& spec) {
  Key key;
  key << static_cast<int>(spec.type) << spec.zero_point << spec.channel_lanes << static_cast<int>(spec.reducer)
      << spec.group << spec.channels << spec.weights_pitch << spec.block_vectors << spec.stride << spec.dilation
      << spec.pixel_stride << spec.tap_loops << spec.long_sums << spec.prefetched_pixels << spec.turns << spec.epilogue
      << spec.line_stride << spec.line_dilation << spec.line_pitch << spec.band_lookahead << std::ssize(spec.segments);
  const auto add = [&](const Spec::Segment& segment) {
    key << segment.outputs << std::ssize(segment.inside);
    for (const Range& range : segment.inside) key << range.first << range.end;
  };
  std::ranges::for_each(spec.segments, add);
  add(spec.band);
  return cached_kernel("window", key, [&](Builder& builder) { Generator(builder, spec).run(); });
}

}  // namespace kiln::cpu
