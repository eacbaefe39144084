#include "gpu/tensor_cores/hopper_epilogue.hpp"

#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

constexpr int panel_rows = 16, panel_columns = 64, panel_size = panel_rows * panel_bytes, panel_sums = 32;

constexpr std::string_view functions = R"(
FUNCTION void store_matrices(uint to, uint a, uint b, uint c, uint d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" :: "r"(to), "r"(a), "r"(b), "r"(c), "r"(d));
}
)";

std::optional<Tiles> tiles_of(const Contraction& problem, const Operand& operand) {
  if (operand.dtype != f16 && operand.dtype != bf16) return std::nullopt;
  return Tiles::of(operand, problem.step.extents, static_cast<int>(problem.column_axes[0]), problem.row_axes,
                   problem.batch_axes);
}

const Operand* copied_input(const Contraction& problem) {
  for (const Operand* input : loaded_inputs(problem))
    if (input->strides[problem.row_axes.back()] != 0 && tiles_of(problem, *input)) return input;
  return nullptr;
}

}  // namespace

int CopiedEpilogue::bytes(const Contraction& problem, int bands, int columns) {
  if (!problem.has_plain_rows() || columns % panel_columns != 0 || problem.columns % 8 != 0 ||
      problem.operands.outputs.size() > 1 || !tiles_of(problem, problem.operands.outputs[0]))
    return 0;
  const int panels = bands * columns / panel_columns;
  return panel_size * (copied_input(problem) ? panels : std::min(panels, 2));
}

double CopiedEpilogue::cycles(const Contraction& problem) {
  return 1.5 + problem.step.formula.cost() + static_cast<double>(loaded_inputs(problem).size());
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

/// Panels are numbered along the rows first.
Box CopiedEpilogue::box_of(const Operand& operand, const WarpTile& tile, const Code& panel) {
  const int across = tile.columns / panel_columns;
  return tiles_of(problem_, operand)
      ->box(w_, panel_rows, tile.which, w_.index("{} + {} % {} * {}", tile.first_column, panel, across, panel_columns),
            w_.index("{} + {} / {} * {}", tile.first_row, panel, across, tile.band_spacing));
}

void CopiedEpilogue::await_stores(int pending) {
  w_.line(R"(asm volatile("cp.async.bulk.wait_group.read {};" ::: "memory"); __syncwarp();)", pending);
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
  write_panel(tile, "panel", address, own);
  w_.line(R"(asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); __syncwarp();)");
  const Writer::Scope one = w_.block("if (THREAD % 32 == 0)");
  box_of(problem_.operands.outputs[0], tile, "panel").store(w_, address);
}

void CopiedEpilogue::write_panel(const WarpTile& tile, const Code& panel, const Code& address, const Code& sums) {
  const ops::Step& step = problem_.step;
  Printer printer(w_, step.formula, step.extents, problem_.operands.inputs, has_rough_outputs(step));
  const Codes corner = box_of(problem_.operands.outputs[0], tile, panel).coordinates;
  const bool is_whole = problem_.columns % panel_columns == 0;
  const Code first = w_.index("{} + THREAD % 4 * 2", is_whole ? w_.or_zero(corner[0], problem_.columns) : corner[0]);
  // Where a thread points for 16 columns, in the engine's swizzle.
  const auto square = [&](int column) {
    return w_.let("uint", "{} + THREAD % 16 * {} + (({} + THREAD / 16 % 2) ^ THREAD % 8) * 16", address, panel_bytes,
                  column / 8);
  };
  Codes pairs;
  Packet inputs{{}, input_ ? input_->dtype : f16, 8};
  for (int i = 0; i < panel_sums; i += 2) {
    if (input_ && i % 8 == 0) inputs.name = load_fragment(w_, square(2 * i), false);
    const Code column = w_.sum(first, i / 4 * 8), row = w_.index("{} + THREAD % 32 / 4 + {}", corner[1], i % 4 * 4);
    const Place place = {{problem_.batch_axes, tile.which},
                         {problem_.row_axes, w_.or_zero(row, problem_.rows)},
                         {problem_.column_axes, is_whole ? column : w_.or_zero(column, problem_.columns), 2}};
    Codes values;
    for (int lane = 0; lane < 2; ++lane) {
      Printer::Given given = printer.given(text("{}[{}]", sums, i + lane));
      if (input_)
        given.merge(printer.given(inputs.element(w_, i % 8 + lane), input_ - problem_.operands.inputs.data()));
      values.push_back(printer.value(step.formula.results[0], lane_of(place, lane), given));
    }
    pairs.push_back(pack(w_, step.outputs[0].dtype, values).name);
  }
  if (!input_) await_stores(1);
  for (int i = 0; i < panel_sums / 2; i += 4)
    w_.line("store_matrices({}, {}, {}, {}, {});", square(4 * i), pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
}

}  // namespace kiln::gpu
