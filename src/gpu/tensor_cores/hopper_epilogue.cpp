#include "gpu/tensor_cores/hopper_epilogue.hpp"

#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

constexpr int panel_rows = 16, panel_columns = 64, panel_size = panel_rows * panel_bytes, panel_sums = 32;

/// Shifted rows are staged two panels wide, with room for the shift.
constexpr int shifted_pitch = 2 * panel_bytes + widest_access;

constexpr std::string_view functions = R"(
FUNCTION void store_matrices(uint to, uint a, uint b, uint c, uint d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" :: "r"(to), "r"(a), "r"(b), "r"(c), "r"(d));
}
FUNCTION void store_halves(uint to, uint pair) {
  asm volatile("{ .reg .b16 low, high; mov.b32 {low, high}, %1; st.shared.b16 [%0], low; st.shared.b16 [%0 + 2], high; }"
               :: "r"(to), "r"(pair) : "memory");
}
FUNCTION void show_to_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); __syncwarp(); }
// Thread i gives row i of 16. The engine takes its whole runs of 16 bytes, and 8 threads each of its ends.
FUNCTION void store_rows(long to, uint from, int bytes) {
  show_to_engine();
  const int head = min((int)-from & 15, bytes), whole = bytes - head & ~15;
  if (THREAD % 32 < 16 && whole > 0)
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                 :: "l"(to + head), "r"(from + head), "r"(whole) : "memory");
  // The first 16 threads tell of the heads, and the others of the tails.
  const int first = THREAD % 32 < 16 ? 0 : head + whole, left = THREAD % 32 < 16 ? head : bytes - first;
  #pragma unroll
  for (int end = 0; end < 32; end += 4) {
    const int teller = end + THREAD % 32 / 8, at = THREAD % 8 * 2;
    const long place = __shfl_sync(~0U, to + first, teller) + at;
    const uint told = __shfl_sync(~0U, (from + first) * 16 + left, teller);
    if (at < told % 16) *(ushort*)place = *(ushort*)__cvta_shared_to_generic(told / 16 + at);
  }
}
)";

std::optional<Tiles> tiles_of(const Contraction& problem, const Operand& operand) {
  if (operand.dtype != f16 && operand.dtype != bf16) return std::nullopt;
  return Tiles::of(operand, problem.step.extents, static_cast<int>(problem.column_axes[0]), problem.row_axes,
                   problem.batch_axes);
}

bool is_aligned(const Contraction& problem) {
  return problem.columns % 8 == 0 && tiles_of(problem, problem.operands.outputs[0]);
}

const Operand* copied_input(const Contraction& problem) {
  if (!is_aligned(problem)) return nullptr;
  for (const Operand* input : loaded_inputs(problem))
    if (input->strides[problem.row_axes.back()] != 0 && tiles_of(problem, *input)) return input;
  return nullptr;
}

/// Where a thread points for 16 columns of a panel, in the engine's swizzle.
Code square(Writer& w, const Code& address, int column) {
  return w.let("uint", "{} + THREAD % 16 * {} + (({} + THREAD / 16 % 2) ^ THREAD % 8) * 16", address, panel_bytes,
               column / 8);
}

}  // namespace

int CopiedEpilogue::bytes(const Contraction& problem, int bands, int columns) {
  const Operand& output = problem.operands.outputs[0];
  if (!problem.has_plain_rows() || columns % panel_columns != 0 || problem.operands.outputs.size() > 1 ||
      (output.dtype != f16 && output.dtype != bf16) || output.strides[problem.column_axes[0]] != 1)
    return 0;
  if (!is_aligned(problem)) return columns % (2 * panel_columns) == 0 ? panel_rows * shifted_pitch : 0;
  const int panels = bands * columns / panel_columns;
  return panel_size * (copied_input(problem) ? panels : std::min(panels, 2));
}

double CopiedEpilogue::cycles(const Contraction& problem) {
  return (is_aligned(problem) ? 1.5 : 4) + problem.step.formula.cost() +
         static_cast<double>(loaded_inputs(problem).size());
}

CopiedEpilogue::CopiedEpilogue(Writer& writer, const Contraction& problem, Code panels, Code barrier)
    : w_(writer),
      problem_(problem),
      input_(copied_input(problem)),
      panels_(std::move(panels)),
      barrier_(std::move(barrier)),
      phase_(w_.variable("int", "0")) {
  w_.define(functions);
}

/// Its first column and row. Panels are numbered along the rows first.
std::pair<Code, Code> CopiedEpilogue::corner_of(const WarpTile& tile, const Code& panel) {
  const int across = tile.columns / panel_columns;
  return {w_.index("{} + {} % {} * {}", tile.first_column, panel, across, panel_columns),
          w_.index("{} + {} / {} * {}", tile.first_row, panel, across, tile.band_spacing)};
}

Box CopiedEpilogue::box_of(const Operand& operand, const WarpTile& tile, const Code& panel) {
  const auto [column, row] = corner_of(tile, panel);
  return tiles_of(problem_, operand)->box(w_, panel_rows, tile.which, column, row);
}

void CopiedEpilogue::await_stores(int pending) {
  // Only these threads store. Without the condition, the assembler may start the epilogue among the products.
  w_.line(R"(if (THREAD % 32 < 16) asm volatile("cp.async.bulk.wait_group.read {};" ::: "memory"); __syncwarp();)",
          pending);
}

void CopiedEpilogue::start_input(const WarpTile& tile) {
  if (!input_) return;
  await_stores(0);
  {
    const Writer::Scope one = w_.block("if (THREAD % 32 == 0)");
    const int panels = tile.sums() / panel_sums;
    w_.line("expect_bytes({}, {});", barrier_, panels * panel_size);
    for (int i = 0; i < panels; ++i)
      box_of(*input_, tile, std::to_string(i)).load(w_, text("{} + {}", panels_, i * panel_size), barrier_);
  }
  w_.line("__syncwarp();");
}

void CopiedEpilogue::write(const WarpTile& tile, const Code& sums) {
  const int panels = tile.sums() / panel_sums;
  if (input_)
    w_.line("await_barrier({0}, {1}), {1} ^= 1;", barrier_, phase_);
  else
    await_stores(0);
  w_.line("#pragma unroll {}", has_long_epilogue(problem_) ? 1 : panels);
  const Writer::Scope each = w_.block("for (int panel = 0; panel < {}; ++panel)", panels);
  const Code own = w_.array(type_name(problem_.step.sum_type()), panel_sums, sums + "[each]");
  for (int panel = 1; panel < panels; ++panel) {
    const Writer::Scope its_turn = w_.block("{}if (panel == {})", panel > 1 ? "else " : "", panel);
    const Writer::Scope all = w_.unrolled("i", panel_sums);
    w_.line("{}[i] = {}[{} + i];", own, sums, panel * panel_sums);
  }
  const Code address = w_.let("uint", "{} + panel % {} * {}", panels_, input_ ? panels : 2, panel_size);
  const Codes pairs = results(tile, address, own);
  is_aligned(problem_) ? store_panel(tile, address, pairs) : store_shifted(tile, pairs);
}

Codes CopiedEpilogue::results(const WarpTile& tile, const Code& address, const Code& sums) {
  const ops::Step& step = problem_.step;
  Printer printer(w_, step.formula, step.extents, problem_.operands.inputs, has_rough_outputs(step));
  const auto [first_column, first_row] = corner_of(tile, "panel");
  const bool is_whole = problem_.columns % panel_columns == 0;
  const int run = problem_.columns % 2 ? 1 : 2;
  const Code first =
      w_.index("{} + THREAD % 4 * 2", is_whole ? w_.or_zero(first_column, problem_.columns) : first_column);
  Codes pairs, values;
  Packet inputs{{}, input_ ? input_->dtype : f16, 8};
  for (int i = 0; i < panel_sums; ++i) {
    if (input_ && i % 8 == 0) inputs.name = load_fragment(w_, square(w_, address, 2 * i), false);
    const Code column = w_.sum(first, i / 4 * 8 + i % 2 - i % run),
               row = w_.index("{} + THREAD % 32 / 4 + {}", first_row, i / 2 % 2 * 8);
    const Place place = {
        {problem_.batch_axes, tile.which},
        {problem_.row_axes, w_.or_zero(row, problem_.rows)},
        {problem_.column_axes, is_whole ? column : w_.or_zero(column, problem_.columns), run, i % run}};
    Printer::Given given = printer.given(text("{}[{}]", sums, i));
    if (input_) given.merge(printer.given(inputs.element(w_, i % 8), input_ - problem_.operands.inputs.data()));
    values.push_back(printer.value(stored_result(step, 0), place, given));
    if (i % 2) pairs.push_back(pack(w_, step.outputs[0].dtype, std::span(values).last(2)).name);
  }
  return pairs;
}

void CopiedEpilogue::store_panel(const WarpTile& tile, const Code& address, const Codes& pairs) {
  if (!input_) await_stores(1);
  for (int i = 0; i < panel_sums / 2; i += 4)
    w_.line("store_matrices({}, {}, {}, {}, {});", square(w_, address, 4 * i), pairs[i], pairs[i + 1], pairs[i + 2],
            pairs[i + 3]);
  w_.line("show_to_engine();");
  const Writer::Scope one = w_.block("if (THREAD % 32 == 0)");
  box_of(problem_.operands.outputs[0], tile, "panel").store(w_, address);
}

void CopiedEpilogue::store_shifted(const WarpTile& tile, const Codes& pairs) {
  const Operand& output = problem_.operands.outputs[0];
  const auto [first_column, first_row] = corner_of(tile, "(panel & ~1)");
  // Thread i knows row i: where it starts, and how much of it there is.
  const Code row = w_.index("{} + THREAD % 16", first_row);
  const Place place = {{problem_.batch_axes, tile.which}, {problem_.row_axes, w_.or_zero(row, problem_.rows)}};
  const Code start = w_.let("long", "(long){} + 2 * ((long){} + {})", w_.pointer(output.number),
                            offset_of(w_, problem_.step.extents, output, place), first_column);
  const Code bytes = w_.let("int", "{} < {} ? 2 * greater(lesser({} - {}, {}), 0) : 0", row, w_.size(problem_.rows),
                            w_.size(problem_.columns), first_column, 2 * panel_columns);
  const Code staged = w_.let("uint", "{} + THREAD % 16 * {} + {} % 16U", panels_, shifted_pitch, "(uint)" + start);
  {
    const Writer::Scope first_of_two = w_.block("if (panel % 2 == 0)");
    await_stores(0);
  }
  for (int i = 0; i < panel_sums / 2; ++i)
    w_.line("store_halves({} + {}, {});",
            w_.let("uint", "__shfl_sync(~0U, {}, THREAD % 32 / 4 + {}) + panel % 2 * {} + THREAD % 4 * 4", staged,
                   i % 2 * 8, panel_bytes),
            i / 2 * 16, pairs[i]);
  w_.line("if (panel % 2) store_rows({}, {}, {});", start, staged, bytes);
}

}  // namespace kiln::gpu
