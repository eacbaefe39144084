#include "gpu/kernels/loops.hpp"

#include <bit>
#include <cmath>
#include <numeric>

#include "gpu/kernels/afterword.hpp"
#include "gpu/kernels/exchange.hpp"
#include "gpu/kernels/loops_kernel.hpp"

namespace kiln::gpu {
namespace {

using expr::Op;
using ops::Access;
using ops::Step;

/// More sequential additions than this would drift.
constexpr int64_t most_chunks = 256;

double octaves(double a, double b) { return std::abs(std::log2(a / b)); }
double octaves_below(double a, double b) { return std::max(std::log2(b / a), 0.0); }

/// What the cost model knows of a step.
struct Profile {
  Profile(const Capabilities& device, const Step& step)
      : elements(element_count(step.extents)), length(element_count(without(step.extents, ~step.reduced()))) {
    step.for_each_access([&](const Access& access) {
      if (distinct_bytes(access, step.extents) >= elements * size_of(access.dtype))
        narrowest = std::min(narrowest, size_of(access.dtype));
    });
    large_inputs = static_cast<int>(std::ranges::count_if(step.inputs, [&](const Access& input) {
      return distinct_bytes(input, step.extents) >= elements * size_of(input.dtype);
    }));
    const bool writes_elements = std::ranges::any_of(step.outputs, [&](const Access& output) {
      return replaced(output.strides, step.reduced(), 0) != output.strides;
    });
    passes = std::ranges::max(step.formula.reduction_depths()) + writes_elements;
    // Registers hold this many of a thread's elements. On a CPU, more only take longer to compile.
    const int work = step.formula.cost() * step.formula.width() / 4;
    capacity = device.is_cpu ? (work > 40 ? 4 : 8) : work > 120 ? 8 : work > 60 || step.formula.width() == 8 ? 32 : 64;
    most_lanes = std::min({widest_access / narrowest, capacity / 2, 8});
    lanes = static_cast<int>(std::gcd<int64_t>(step.extents.back(), most_lanes));
  }

  int64_t elements, length;
  int narrowest = 4;  ///< The element size of its large operands.
  int large_inputs, passes, capacity, most_lanes;
  int lanes;  ///< The most that divide the last axis.
};

/// A block's threads share 64K registers.
int most_elements(const Capabilities& device, const Profile& profile) {
  return std::min(profile.capacity * device.max_threads, 32 * 1024 * profile.capacity / 64);
}

class Planner {
 public:
  Planner(const Capabilities& device, const Step& step)
      : device_(device), step_(step), profile_(device, step), last_(step.extents.size() - 1) {}

  std::vector<std::pair<LoopsTiling, double>> tilings() {
    for (int lanes = profile_.lanes; lanes > 0; lanes /= 2) {
      if (!step_.reduced())
        offer_maps(lanes);
      else if (has_axis(step_.reduced(), last_))
        offer_along(lanes);
      else
        offer_across({.columns = step_.reduced(), .lanes = lanes});
    }
    const bool has_plain_rows = step_.reduced() ? step_.reduced() == 1U << last_ : last_ == 0;
    const std::optional<Operand> main = peeled_operand(step_);
    if (has_plain_rows && main && step_.extents[last_] >= int64_t{4} * profile_.most_lanes &&
        !step_.as<ops::Loops>()->summed_outputs &&
        main->width(last_, profile_.lanes) < std::min(profile_.most_lanes, widest_access / size_of(main->dtype))) {
      peels_ = true;
      step_.reduced() ? offer_along(profile_.most_lanes) : offer_maps(profile_.most_lanes);
    }
    return std::move(offers_);
  }

 private:
  std::vector<int> block_sizes() const {
    std::vector<int> sizes = {std::min(device_.max_threads, 64)};
    while (2 * sizes.back() <= std::min(device_.max_threads, 512)) sizes.push_back(2 * sizes.back());
    return sizes;
  }

  void offer_maps(int lanes) {
    int turned = -1, repeated = -1;
    for (const Access& input : step_.inputs)
      for (int axis = 0; axis < last_ && input.buffer != Access::no_buffer && input.strides[last_] != 0; ++axis) {
        if (std::abs(input.strides[axis]) == 1 && std::abs(input.strides[last_]) > 1) turned = axis;
        if (input.strides[axis] == 0 && (repeated < 0 || step_.extents[axis] > step_.extents[repeated]))
          repeated = axis;
      }
    if (turned >= 0) return offer_across({.columns = 1U << turned, .lanes = lanes, .has_adjacent_items = true});
    // Down an axis that an input repeats along, a thread reads it once for all its items.
    if (repeated >= 0) offer_across({.columns = 1U << repeated, .lanes = lanes});
    for (int threads : block_sizes())
      for (int items = 1; items <= 8; items *= 2)
        offer({axes_between(0, last_ + 1), lanes, items, 1, threads}, repeated >= 0 ? 1.1 : 1);
  }

  void offer_along(int lanes) {
    const int64_t columns = profile_.length / lanes;
    const int most_cluster = step_.as<ops::Loops>()->summed_outputs ? 1 : device_.max_cluster();
    for (int cluster = 1; cluster <= most_cluster && step_.formula.has(Op::reduce); cluster *= 2)
      for (int items : {1, 2, 3, 4, 5, 6, 8, 12, 16, 32}) {
        const int64_t needed = ceil_div(columns, int64_t{items} * cluster);
        if (needed * items * lanes > most_elements(device_, profile_) || (cluster > 1 && needed < 2 * warp)) continue;
        const auto team = static_cast<int>(needed < warp ? std::bit_ceil<uint64_t>(needed) : round_up(needed, warp));
        for (int threads : block_sizes())
          if (threads >= 2 * team && (cluster == 1 || threads == 2 * team))
            offer({step_.reduced(), lanes, items, threads / team, team, cluster});
        if (team >= warp) offer({step_.reduced(), lanes, items, 1, team, cluster});
      }
    for (int threads : block_sizes())
      for (int team = threads; team >= std::min(threads, warp); team /= 2)
        for (int items = 1; items <= 8; items *= 2)
          offer({step_.reduced(), lanes, items, threads / team, team, 1, false, true});
  }

  void offer_across(LoopsTiling tiling) {
    const int64_t columns = element_count(without(step_.extents, ~tiling.columns));
    const int64_t inner =
        element_count(subrange(step_.extents, std::bit_width(tiling.columns), last_ + 1)) / tiling.lanes;
    for (int threads : block_sizes()) {
      std::vector<int64_t> widths = {inner};
      for (int width = 2; width <= threads; width *= 2)
        if (width != inner) widths.push_back(width);
      for (int64_t width : widths)
        for (int items = 1; items <= 16 && width <= threads; items *= 2) {
          tiling.row_threads = static_cast<int>(width);
          tiling.column_threads = threads / tiling.row_threads;
          tiling.items = items;
          tiling.streams = step_.reduced() && tiling.span() < columns;
          offer(tiling, width < inner && inner % width != 0 ? 1.05 : 1);
        }
    }
  }

  void offer(LoopsTiling tiling, double factor = 1) {
    const int held = tiling.lanes * tiling.items, threads = tiling.threads();
    tiling.peels = peels_;
    if (held > profile_.capacity || threads > device_.max_threads ||
        (peels_ && tiling.column_threads < 2 * tiling.lanes))
      return;
    LoopsShape shape(step_, tiling);
    if (step_.reduced() && !shape.is_along && threads * tiling.lanes * step_.formula.width() > device_.local_bytes / 2)
      return;
    if (step_.as<ops::Loops>()->summed_outputs) {
      if (tiling.streams || held > profile_.capacity / 2) return;
      tiling.summing_blocks = 1;
      // No more than the device holds at once, since each leaves a row to be added up.
      const int64_t wanted = std::max<int64_t>(int64_t{device_.units} * resident_blocks(step_, tiling),
                                               ceil_div(shape.row_tiles, 4 * most_chunks));
      factor *= 1 + 0.05 * octaves(threads, 128);
      shape.blocks = tiling.summing_blocks = std::min(ceil_div(shape.row_tiles, 4), wanted);
    }
    offers_.emplace_back(tiling, factor * cost(tiling, shape));
  }

  /// These nests wait for memory, so the model counts what keeps a kernel from its bandwidth.
  double cost(const LoopsTiling& tiling, const LoopsShape& shape) const {
    const double threads = tiling.threads(), chunks = static_cast<double>(ceil_div(shape.columns, tiling.span()));
    const double padded = static_cast<double>(shape.row_tiles * tiling.row_threads * tiling.span()) * chunks;
    const double bytes = tiling.lanes * profile_.narrowest, full_device = device_.units * 1024.0;
    const double fast_threads = shape.is_along ? tiling.column_threads : tiling.row_threads;
    // Such threads have much to do besides their elements, or none beside them to cover their waits.
    const bool is_wide = tiling.cluster > 1 || (tiling.streams && !shape.is_along);
    // A small step is over after one trip to memory, which is shortest with little in each thread.
    const double ideal_bytes = std::clamp(
        static_cast<double>(profile_.elements) * profile_.narrowest / full_device, 4.0,
        is_wide                                                          ? 128.0
        : tiling.summing_blocks                                          ? 24.0 * profile_.narrowest
        : step_.reduced() && shape.is_along && profile_.large_inputs > 1 ? 20.0
        : step_.reduced() || tiling.has_adjacent_items || (!shape.is_along && step_.formula.cost() > 12) ? 64.0
                                                                                                         : 32.0);

    double cost = 1 + 0.4 * (padded / static_cast<double>(shape.rows * shape.columns) - 1);
    cost *= 1 + 0.08 * octaves(bytes * tiling.items, ideal_bytes);
    cost *= 1 + 0.1 * octaves_below(bytes, std::min(ideal_bytes, 16.0));
    cost *= 1 + 0.02 * octaves(threads, 256);
    if (tiling.cluster > 1) cost *= 1.06 + 0.02 * std::log2(tiling.cluster);
    // A unit that holds one block of a cluster idles whenever that waits for the others.
    if (tiling.cluster > 1 && threads * (tiling.lanes * tiling.items + 24) > 32768) cost *= 1.4;
    if (tiling.cluster > 1 && tiling.row_threads == 1 && step_.inputs.size() > 4) cost *= 1.05;
    cost *= 1 + 0.05 * octaves_below(static_cast<double>(shape.blocks), device_.units);
    if (step_.reduced() && shape.is_along && tiling.items > 1)
      cost *= 1 + 0.15 * octaves_below(fast_threads * bytes, 128);
    if (!shape.is_along)
      cost *= 1 + 0.1 * octaves_below(fast_threads * bytes, tiling.has_adjacent_items ? 128
                                                            : tiling.streams          ? 256
                                                                                      : 512);
    if (tiling.has_adjacent_items) {
      cost *= 1 + 0.1 * octaves_below(static_cast<double>(tiling.span()) * profile_.narrowest, 256);
      cost *= 1 + 0.1 * octaves_below(tiling.items * profile_.narrowest, 16);
    }
    if (step_.reduced() && tiling.column_threads > (shape.is_along && device_.is_cuda() ? warp : 1)) cost *= 1.03;
    // Each item takes registers for its place, and each lane across the rows for its sums.
    if (tiling.items > 16 || (tiling.streams && !shape.is_along && tiling.lanes > 4)) cost *= 1.25;
    if (tiling.streams) {
      cost *= 1.02 + 0.4 * (profile_.passes - 1);
      // Trips to memory that follow one another show when too few threads are waiting.
      const double busy = std::min(static_cast<double>(shape.blocks) * threads / full_device, 1.0);
      cost *= 1 + (1 - busy) * 0.3 * std::log2(chunks);
      if (chunks > most_chunks) cost *= 4;
    }
    return cost;
  }

  const Capabilities& device_;
  const Step& step_;
  const Profile profile_;
  const int last_;
  bool peels_ = false;
  std::vector<std::pair<LoopsTiling, double>> offers_;
};

/// The kernel leaves partial sums in the scratch, and a second one adds them up.
void write_with_summed_outputs(Routine& routine, const Driver& driver, const Step& step, const LoopsTiling& tiling) {
  const Dims columns = without(step.extents, ~step.reduced());
  const int64_t parts = tiling.summing_blocks;
  Step first = step;
  Afterword second(step, joined({parts}, columns));
  std::vector<std::pair<int, int64_t>> moved;
  for (int output = 0; output < std::ssize(step.outputs); ++output) {
    if (!has_axis(step.as<ops::Loops>()->summed_outputs, output)) continue;
    const int number = static_cast<int>(step.inputs.size()) + output;
    const DType type = first.outputs[output].dtype = expr::compute_type(step.outputs[output].dtype);
    first.alignments[number] = widest_access;
    moved.emplace_back(number, routine.scratch_bytes);
    const expr::Expr partial = second.read_scratch(routine, type, row_major_strides(second.extents()));
    Access total = step.outputs[output];
    total.strides = joined({0}, without(total.strides, ~step.reduced()));
    second.write(number, total, parts > 1 ? reduce(expr::Reducer::sum, partial) : partial);
  }
  routine.launches.push_back(write_loops(driver, first, tiling));
  for (const auto& [number, bytes] : moved) {
    for (Parameter& parameter : routine.launches.back().parameters)
      if (parameter.kind == Parameter::Kind::memory && parameter.operand == number)
        parameter = {parameter.kind, scratch_operand(step), bytes};
  }
  second.add_to(routine, driver);
}

}  // namespace

std::optional<graph::Split> choose_split(const Capabilities& device, const Step& step) {
  if (!step.reduced() || !step.formula.has(Op::reduce) || step.as<ops::Loops>()->summed_outputs) return std::nullopt;
  const Profile profile(device, step);
  const int last = step.extents.size() - 1, axis = std::countr_zero(step.reduced());
  const int64_t length = profile.length, rows = profile.elements / length, run = step.extents[last];
  const bool along = has_axis(step.reduced(), last);
  if (along && graph::is_combining(step)) return std::nullopt;
  // Such as a group norm's channels, of which a few lie together.
  const bool keeps_last = along && axis < last && !has_axis(step.reduced(), last - 1) &&
                          run * profile.narrowest < 128 && length / run > 64 && profile.elements > (1 << 20) &&
                          !step.formula.has(Op::load_at);
  const int64_t streamed = length / (keeps_last ? run : 1), lines = rows * (keeps_last ? run : 1);
  const int64_t threads = std::min(device.max_threads, 256);

  // The elements of a row that a block takes in one trip to memory, and the blocks that there are without a split.
  int64_t trip = threads * std::min(profile.capacity, 4 * profile.lanes), blocks = rows;
  if (along && !keeps_last) {
    const int64_t held =
        int64_t{most_elements(device, profile)} * std::min(32 * profile.lanes, 64) / 64 * device.max_cluster();
    if (length <= held && (profile.passes > 1 || length <= 8 * trip)) return std::nullopt;
  } else {
    const int64_t width = std::min<int64_t>(lines, 512 / profile.narrowest);
    trip = std::max<int64_t>(threads * std::min(profile.capacity, 64 / profile.narrowest) / width, 1);
    blocks = std::max<int64_t>(lines / width, 1);
    // A narrower block takes more of each row at once, which will do for a small step.
    if (!keeps_last && streamed <= 1024 && profile.elements <= (1 << 21)) return std::nullopt;
  }
  const bool is_across = !along || keeps_last;
  const int64_t wanted_blocks = (is_across ? 2 : 4) * int64_t{device.units};
  int64_t chunks = blocks * 2 >= wanted_blocks ? 1 : std::min(wanted_blocks / blocks, streamed / (2 * trip));
  chunks = std::min(std::max(chunks, ceil_div(streamed, trip * most_chunks / 2)), step.extents[axis]);
  if (chunks <= 1 && !keeps_last) return std::nullopt;
  // Equal chunks need no kernel for a remainder.
  const int64_t chunk = ceil_div(step.extents[axis], std::max<int64_t>(chunks, 1)),
                unit = axis == last ? profile.lanes : 1;
  for (int64_t even = round_up(chunk, unit); even < 2 * chunk && even < step.extents[axis]; even += unit)
    if (step.extents[axis] % even == 0) return graph::Split{axis, even, keeps_last, is_across};
  return graph::Split{axis, std::min(round_up(chunk, unit), step.extents[axis] - !keeps_last), keeps_last};
}

bool can_sum_over_rows(const Capabilities& device, const Step& step) {
  return has_axis(step.reduced(), step.extents.size() - 1) && !Planner(device, step).tilings().empty();
}

Candidates loops_candidates(const Driver& driver, const Step& step) {
  Candidates candidates;
  for (const auto& [tiling, cost] : Planner(driver.capabilities, step).tilings()) {
    const bool is_flat = !step.reduced() && tiling.columns == axes_between(0, step.extents.size());
    candidates.push_back(
        {text("lanes={} items={} threads={}x{}{}{}", tiling.lanes, tiling.items, tiling.row_threads,
              tiling.column_threads,
              (tiling.cluster > 1 ? text(" cluster={}", tiling.cluster) : "") + (tiling.peels ? " peeled" : ""),
              step.reduced() ? (tiling.streams ? " streamed" : " held")
              : is_flat      ? " flat"
                             : " tiled"),
         cost, [&driver, &step, tiling = tiling](Routine& routine) {
           if (tiling.summing_blocks) return write_with_summed_outputs(routine, driver, step, tiling);
           routine.launches.push_back(write_loops(driver, step, tiling));
         }});
  }
  return candidates;
}

}  // namespace kiln::gpu
