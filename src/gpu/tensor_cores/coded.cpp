// The weights are the instruction's A, 16 columns at a time, and 8 rows are its B. Any order of depths will do if both
// agree, so a thread takes 16 neighbouring bytes of a column. A block's warps share out the depth.
#include "gpu/tensor_cores/coded.hpp"

#include "gpu/kernels/contraction_problem.hpp"
#include "gpu/kernels/exchange.hpp"
#include "gpu/tensor_cores/warp.hpp"
#include "ops/sources.hpp"

namespace kiln::gpu {
namespace {

/// Past this, dequantizing once for the ordinary product is quicker.
constexpr int64_t most_rows = 96;
constexpr int nibbles_a_chunk = 4 * 2 * widest_access;

const ops::Matmul::Coding& coding_of(const ops::Step& step) { return *matmul_of(step)->coding; }

struct Strategy {
  int rows, columns, warps;
};

class CodedWriter {
 public:
  CodedWriter(const Driver& driver, const ops::Step& step, const Strategy& strategy)
      : problem_(step),
        coding_(coding_of(step)),
        s_(strategy),
        type_(step.sources[0].dtype),
        has_nibbles_(step.sources[1].packed && packs_nibbles(driver.capabilities, step)),
        codes_(has_nibbles_ ? 2 * widest_access : widest_access),
        by_bit_tricks_(has_nibbles_ && coding_.format != f4e2m1 &&
                       !(coding_.has_zero_points && is_float(step.sources[3].dtype))),
        w_(driver, step, "contract_coded", s_.warps * warp) {
    for (int source = 1; source < 3 + coding_.has_zero_points; ++source)
      loads_.push_back(formula_.load(source - 1, step.sources[source].dtype));
    weight_ = ops::dequantized(coding_.format, loads_).id;
  }

  Launch write() {
    const Dims tiles = {problem_.batch, ceil_div(problem_.columns, s_.columns), ceil_div(problem_.rows, s_.rows)};
    const Codes tile = w_.unravel("BLOCK", tiles);
    which_ = tile[0];
    first_column_ = w_.product(tile[1], s_.columns);
    first_row_ = w_.product(tile[2], s_.rows);
    problem_.skip_if_empty(w_, which_, "return");
    matrix_ = problem_.matrix_of(w_, which_);
    sums_ = w_.array("float", s_.rows * s_.columns / warp, "0");
    {
      w_.line("#pragma unroll {}", s_.rows * s_.columns <= 512 ? 2 : 1);
      const Writer::Scope chunks = w_.block("for (Index chunk = THREAD / 32 * {0}; chunk < {1}; chunk += {2})",
                                            4 * codes_, problem_.depth, 4 * codes_ * s_.warps);
      multiply_chunk();
    }
    add_up_warps();
    return w_.finish(element_count(tiles));
  }

 private:
  /// The 8 weights from `first` on, as four pairs of 16-bit floats.
  Codes pairs_of(const Packet& codes, int first, const Codes& parameters) {
    Codes pairs;
    if (by_bit_tricks_) {
      // A code in the low bits of a float whose last place is 1 only needs that float taken away. The halves of a word
      // are codes i and i + 4.
      const int bias = (type_ == f16 ? 1024 : 128) + (coding_.format == s4 ? 8 : 0);
      const Code zero = w_.let("uint", "to_{0}_pair({1} + {2}, {1} + {2})", type_, bias,
                               coding_.has_zero_points ? parameters[1] : "0");
      const Code scale = w_.let("uint", "to_{0}_pair({1}, {1})", type_, parameters[0]);
      w_.define(text(R"(FUNCTION uint widen_pair(uint codes, uint zero, uint scale) {{
  uint x;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0x6a;" : "=r"(x) : "r"(codes), "r"(0x{1:04x}{1:04x}));
  asm("fma.rn.{0}x2 %0, %1, %2, %0;" : "+r"(x) : "r"(zero), "r"(0x{2:04x}{2:04x}));
  asm("fma.rn.{0}x2 %0, %0, %1, %2;" : "+r"(x) : "r"(scale), "r"(0x80008000));
  return x;
}}
)",
                     type_, (type_ == f16 ? 0x6400 : 0x4300) | (coding_.format == s4 ? 8 : 0),
                     type_ == f16 ? 0xbc00 : 0xbf80));
      for (int i = 0; i < 4; ++i)
        pairs.push_back(
            w_.let("uint", "widen_pair({}.{} >> {}, {}, {})", codes.name, "xyzw"[first / 8], 4 * i, zero, scale));
      return pairs;
    }
    Printer printer(w_, formula_, {}, {});
    Codes values;
    for (int i = first; i < first + 8; ++i) {
      Printer::Given given = {
          {loads_[0].id, has_nibbles_ ? w_.let("int", "{}.{} >> {} & 15", codes.name, "xyzw"[i / 8], i % 8 * 4)
                                      : codes.element(w_, i)}};
      for (size_t p = 0; p < parameters.size(); ++p) given[loads_[p + 1].id] = parameters[p];
      values.push_back(printer.value(weight_, {}, given));
    }
    for (int i = 0; i < 8; i += 2) pairs.push_back(pack(w_, type_, std::span(values).subspan(i, 2)).name);
    return pairs;
  }

  /// The group of the thread's codes from `first` on. Those of a chunk's small groups are read together.
  Coordinate group_of(int first) {
    const Dims axis = {problem_.step.extents.size() - 2};
    const int64_t group = coding_.group;
    if (group >= problem_.depth) return {axis, "0"};
    if (!has_nibbles_) return {axis, w_.index("(chunk + THREAD % 4 * {}) / {}", codes_, group)};
    if (group % nibbles_a_chunk != 0 && nibbles_a_chunk % group != 0)
      return {axis, w_.index("(chunk + {}) / {}", 4 * first, group)};
    return {axis, w_.index("chunk / {}", group), static_cast<int>(ceil_div(nibbles_a_chunk, group)),
            static_cast<int>(4 * first / group)};
  }

  void multiply_chunk() {
    const int last = problem_.step.extents.size() - 1;
    const Code line = w_.index("THREAD % 32 / 4");
    const auto place = [&](int column, const Coordinate& along_depth) {
      return Place{{problem_.bundles ? Dims{0} : problem_.batch_axes, matrix_},
                   {{last}, w_.or_zero(w_.sum(first_column_, w_.sum(line, column)), problem_.columns)},
                   along_depth};
    };
    const Operand& bytes = problem_.operands.sources[1];
    const Code own_bytes = w_.index("chunk / {} + THREAD % 4 * {}", codes_ / widest_access, widest_access);
    std::vector<Packet> codes;
    for (int column = 0; column < s_.columns; column += 8)
      codes.push_back(load(w_, bytes,
                           offset_of(w_, problem_.step.sources[1].shape, bytes, place(column, {{last - 1}, own_bytes})),
                           widest_access));
    Printer reader(w_, formula_, problem_.step.sources[2].shape, {});
    const Matrix a = problem_.a(w_, which_, first_row_);
    for (int first = 0; first < codes_; first += 8) {
      std::vector<Codes> weights;
      for (int column = 0; column < s_.columns; column += 8) {
        Codes parameters;
        for (int source = 2; source < 3 + coding_.has_zero_points; ++source)
          parameters.push_back(reader.load(problem_.operands.sources[source], place(column, group_of(first))));
        weights.push_back(pairs_of(codes[column / 8], first, parameters));
      }
      const Code depth =
          w_.sum(w_.index("chunk + THREAD % 4 * {}", has_nibbles_ ? 8 : codes_), has_nibbles_ ? 4 * first : first);
      for (int row = 0; row < s_.rows; row += 8) {
        const Code x = load(w_, a.operand, a.find(w_.sum(line, row), depth).offset, 8).name;
        const auto pair = [&](int i) {
          return by_bit_tricks_ ? w_.let("uint", "__byte_perm({0}.{1}, {0}.{2}, {3})", x, "xy"[i / 2], "zw"[i / 2],
                                         i % 2 ? "0x7632" : "0x5410")
                                : text("{}.{}", x, "xyzw"[i]);
        };
        for (int column = 0; column < s_.columns; column += 16)
          for (int i = 0; i < 4; i += 2) {
            const Codes &low = weights[column / 8], &high = weights[column / 8 + 1];
            multiply(w_, {std::string(name_of(type_)), std::string(name_of(type_)), f32, 2}, sums_,
                     (row * s_.columns + column * 8) / warp,
                     text("make_uint4({}, {}, {}, {})", low[i], high[i], low[i + 1], high[i + 1]), pair(i),
                     pair(i + 1));
          }
      }
    }
  }

  void add_up_warps() {
    const int pitch = s_.columns + 4, each = s_.rows * pitch;
    const Code shared = w_.local_array("float", int64_t{s_.warps} * each);
    const Code own = w_.index("THREAD / 32 * {} + THREAD % 4 * {} + THREAD % 32 / 4", each, 2 * pitch);
    for (int row = 0; row < s_.rows; row += 8)
      for (int column = 0; column < s_.columns; column += 16)
        for (int i = 0; i < 4; ++i)
          w_.line("{}[{} + {}] = {}[{}];", shared, own, (row + i % 2) * pitch + column + i / 2 * 8, sums_,
                  (row * s_.columns + column * 8) / warp + i);
    w_.line("SYNC();");
    const Writer::Scope outputs = w_.block("for (int i = THREAD; i < {}; i += {})", s_.rows * s_.columns, w_.threads);
    const Code row = w_.index("i / {}", s_.columns), column = w_.index("i % {}", s_.columns);
    Code total = "0";
    for (int i = 0; i < s_.warps; ++i) total += text(" + {}[{} * {} + {} + {}]", shared, row, pitch, column, i * each);
    std::vector<Results> results;
    problem_.add_results(w_, results, which_, w_.sum(first_row_, row), w_.sum(first_column_, column), Codes{total});
    problem_.write(w_, results, 1, "0");
  }

  const Contraction problem_;
  const ops::Matmul::Coding& coding_;
  const Strategy s_;
  const DType type_;
  const bool has_nibbles_;
  const int codes_;  ///< In a thread's 16 bytes.
  const bool by_bit_tricks_;
  Writer w_;
  expr::Formula formula_;
  std::vector<expr::Expr> loads_;
  int weight_;
  Code which_, matrix_, first_row_, first_column_, sums_;
};

}  // namespace

bool dequantizes_to_16_bits(const Capabilities& device, const ops::Step& step) {
  const ops::Matmul* matmul = matmul_of(step);
  const DType type = step.sources[0].dtype;
  return device.architecture >= 80 && matmul && matmul->coding && (type == f16 || type == bf16) &&
         step.sources[2].dtype == type;
}

bool packs_nibbles(const Capabilities& device, const ops::Step& step) {
  if (!dequantizes_to_16_bits(device, step)) return false;
  const ops::Source& weights = step.sources[1];
  const DType format = coding_of(step).format;
  return (format == s4 || format == u4 || format == f4e2m1) &&
         weights.shape[weights.shape.size() - 2] % nibbles_a_chunk == 0;
}

bool suits_coded_kernel(const Capabilities& device, const ops::Step& step) {
  if (!dequantizes_to_16_bits(device, step)) return false;
  const ops::Source& weights = step.sources[1];
  const int64_t depth = step.sources[0].shape.back(), group = coding_of(step).group;
  const int codes = (step.sources[1].packed && packs_nibbles(device, step) ? 2 : 1) * widest_access;
  return element_count(step.extents) <= most_rows * (ops::distinct_bytes(weights, weights.shape) / depth) &&
         depth % (int64_t{4} * codes) == 0 && (group % codes == 0 || group >= depth);
}

Candidates coded_candidates(const Driver& driver, const ops::Step& step) {
  const Contraction problem(step);
  const int64_t columns = problem.columns, rows = problem.rows, depth = problem.depth;
  Candidates candidates;
  for (const int tile_rows : {8, 16, 32})
    for (const int tile_columns : {16, 32, 64})
      for (const int warps : {2, 4, 8, 16}) {
        if (warps * tile_rows * (tile_columns + 4) * 4 > (48 << 10) || tile_rows * tile_columns > 1024) continue;
        const auto in_turn = static_cast<double>(ceil_div(
            problem.batch * ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns), driver.capabilities.units));
        const auto chunks = static_cast<double>(ceil_div(depth, int64_t{nibbles_a_chunk} * warps));
        // For a warp's chunk: widening the weights, and bringing the rows from the cache.
        const double busy = 2.5 * tile_columns + 5.0 * static_cast<double>(std::min<int64_t>(tile_rows, rows)) +
                            tile_rows * tile_columns / 16.0;
        const double cost =
            in_turn * warps * chunks * busy + std::max(in_turn * warps / 16, 1.0) * (chunks * 400 + 600);
        candidates.push_back({text("coded tile={}x{} warps={}", tile_rows, tile_columns, warps), cost,
                              [&driver, &step, s = Strategy{tile_rows, tile_columns, warps}](Routine& routine) {
                                Contraction(step).sort_rows(routine, driver);
                                routine.launches.push_back(CodedWriter(driver, step, s).write());
                              }});
      }
  return candidates;
}

}  // namespace kiln::gpu
