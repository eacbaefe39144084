#include "cpu/kernels/channel_sums.hpp"

#include <map>

namespace kiln::cpu {
namespace {

using expr::Op;

/// Distances are in bytes.
struct Spec {
  struct Tap {
    int64_t x, sums;
    Range pixels;  ///< Of a line, for which it is inside.
  };
  DType dy_type, x_type;
  int group, member;
  int64_t channels, width, dy_step, x_step;
  std::vector<Tap> taps;

  enum Argument { dy, x, sums, table, lines };
};

/// The pixels of dy that wait in registers, so that each load of x serves all the taps that meet it.
int block_pixels() { return machine().vector_registers / 4; }

void add_block(Builder& b, const Spec& spec, Range pixels, int lanes, Reg dy, Reg x, const std::vector<Reg>& sums) {
  std::vector<int> member(machine().lanes());
  for (int lane = 0; lane < machine().lanes(); ++lane) member[lane] = lane / spec.group * spec.group + spec.member;
  std::map<int64_t, std::vector<std::pair<Reg, Reg>>> meetings;  // By the place in x: a sum and a factor.
  for (int64_t i = 0; i < pixels.size(); ++i) {
    Reg factor = b.load(spec.dy_type, {dy, i * spec.dy_step}, lanes);
    if (spec.group > 1) factor = b.shuffle(factor, member);
    for (size_t tap = 0; tap < sums.size(); ++tap)
      if (const Range inside = spec.taps[tap].pixels; pixels.first + i >= inside.first && pixels.first + i < inside.end)
        meetings[spec.taps[tap].x + i * spec.x_step].emplace_back(sums[tap], factor);
  }
  for (const auto& [offset, pairs] : meetings) {
    const Reg value = b.load(spec.x_type, {x, offset}, lanes);
    for (const auto& [sum, factor] : pairs) b.update(sum, Op::fma, factor, value, sum);
  }
  b.advance(dy, pixels.size() * spec.dy_step);
  b.advance(x, pixels.size() * spec.x_step);
}

void add_line(Builder& b, const Spec& spec, int lanes, Reg dy, Reg x, const std::vector<Reg>& sums) {
  for (int64_t first = 0; first < spec.width;) {
    // Blocks are alike until some tap enters or leaves x.
    int64_t change = spec.width;
    for (const Spec::Tap& tap : spec.taps)
      for (int64_t edge : {tap.pixels.first, tap.pixels.end}) change = edge > first ? std::min(change, edge) : change;
    const Range block{first, std::min(first + block_pixels(), spec.width)};
    const int64_t count = std::max<int64_t>((change - first) / block.size(), 1);
    b.loop(b.scalar(count), [&] { add_block(b, spec, block, lanes, dy, x, sums); });
    first += count * block.size();
  }
}

KernelPointer kernel_for(const Spec& spec) {
  Key key;
  key << static_cast<int>(spec.dy_type) << static_cast<int>(spec.x_type) << spec.group << spec.member << spec.channels
      << spec.width << spec.dy_step << spec.x_step << std::ssize(spec.taps);
  for (const Spec::Tap& tap : spec.taps) key << tap.x << tap.sums << tap.pixels.first << tap.pixels.end;

  return cached_kernel("channel_sums", key, [&](Builder& b) {
    const Reg dy = b.variable(b.argument(Spec::dy)), x = b.variable(b.argument(Spec::x)),
              totals = b.variable(b.argument(Spec::sums));
    const auto vector = [&](int lanes) {
      std::vector<Reg> sums(spec.taps.size());
      for (Reg& sum : sums) sum = b.variable(b.constant(f32, 0));
      const Reg table = b.variable(b.argument(Spec::table));
      b.loop(b.argument(Spec::lines), [&] {
        const auto start = [&](Reg base, int64_t at) {
          return b.variable(b.scalar_op(Op::add, base, b.load_scalar({table, at})));
        };
        const Reg dy_line = start(dy, 0), x_line = start(x, sizeof(int64_t));
        add_line(b, spec, lanes, dy_line, x_line, sums);
        b.advance(table, 2 * int64_t{sizeof(int64_t)});
      });
      for (size_t tap = 0; tap < sums.size(); ++tap) {
        const Address total{totals, spec.taps[tap].sums};
        b.store(f32, total, b.op(Op::add, f32, sums[tap], b.load(f32, total, lanes)), lanes);
      }
      for (const auto& [pointer, type] : {std::pair{dy, spec.dy_type}, {x, spec.x_type}, {totals, f32}})
        b.advance(pointer, int64_t{lanes} * size_of(type));
    };
    const int lanes = machine().lanes();
    b.loop(b.scalar(spec.channels / lanes), [&] { vector(lanes); });
    if (spec.channels % lanes) vector(static_cast<int>(spec.channels % lanes));
  });
}

}  // namespace

ChannelSums::ChannelSums(const Problem& problem) {
  const ops::Geometry& geometry = problem.geometry;
  const int last = problem.box.size() - 1;
  const Dims dy = in_bytes(problem.dy.strides, problem.dy.dtype), x = in_bytes(problem.x.strides, problem.x.dtype),
             sums = in_bytes(problem.sums, f32);
  // Where a tap of a line's first pixel lies, and the pixels of the line for which it is inside.
  const auto locate = [&](const Dims& line, const Dims& tap) {
    Spec::Tap found{line[0] * x[0], offset_of(joined({0, 0}, tap), sums), {0, problem.box[last]}};
    bool is_inside = true;
    for (int axis = 1; axis <= last; ++axis) {
      const int64_t stride = geometry.strides[axis - 1], pixel = axis < last ? line[axis] : 0,
                    at = pixel * stride + tap[axis - 1] * geometry.dilations[axis - 1];
      const auto below = [&](int64_t index) { return ceil_div(index - at, stride); };
      const Range range{below(problem.first[axis]), below(problem.first[axis] + problem.inside[axis])};
      found.x += at * x[axis];
      if (axis < last) is_inside &= range.first <= 0 && range.end > 0;
      found.pixels = {std::max<int64_t>(range.first, 0), std::min(range.end, problem.box[last])};
    }
    if (!is_inside) found.pixels = {};
    return found;
  };

  // As many taps as the registers hold, in whole rows of the kernel if they can.
  const int64_t taps = element_count(geometry.kernel), most = machine().vector_registers - block_pixels() - 3,
                unit = geometry.kernel.back() <= most ? geometry.kernel.back() : 1,
                count = unit * ceil_div(taps / unit, ceil_div(taps / unit, most / unit));
  for (int64_t first = 0; first < taps; first += count) {
    std::map<std::vector<int64_t>, std::vector<Dims>> lines_by_taps;
    Dims line = Dims::filled(last, 0);
    do {
      std::vector<int64_t> inside;
      for (int64_t tap = first; tap < std::min(first + count, taps); ++tap)
        if (locate(line, index_at(tap, geometry.kernel)).pixels.size() > 0) inside.push_back(tap);
      if (!inside.empty()) lines_by_taps[inside].push_back(line);
    } while (next_index(line, subrange(problem.box, 0, last)));

    for (const auto& [inside, lines] : lines_by_taps) {
      const Dims lead = index_at(inside[0], geometry.kernel);
      const Spec::Tap origin = locate(lines[0], lead);
      Spec spec{problem.dy.dtype, problem.x.dtype,   problem.group, 0,
                problem.channels, problem.box[last], dy[last],      x[last] * geometry.strides.back()};
      for (int64_t tap : inside) {
        const Spec::Tap at = locate(lines[0], index_at(tap, geometry.kernel));
        spec.taps.push_back({at.x - origin.x, at.sums - origin.sums, at.pixels});
      }
      std::vector<int64_t> starts;
      for (const Dims& one : lines) starts.insert(starts.end(), {offset_of(one, dy), locate(one, lead).x});
      for (; spec.member < spec.group; ++spec.member)
        passes_.push_back({kernel_for(spec), origin.sums + spec.member * sums[1], starts});
    }
  }
}

void ChannelSums::run(Pointer dy, Pointer x, Pointer sums) const {
  for (const Pass& pass : passes_)
    (*pass.kernel)(std::array{dy, x, sums + pass.sums_offset, reinterpret_cast<Pointer>(pass.lines.data()),
                              std::ssize(pass.lines) / 2}
                       .data());
}

}  // namespace kiln::cpu
