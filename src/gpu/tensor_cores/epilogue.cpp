#include "gpu/tensor_cores/epilogue.hpp"

#include <numeric>

#include "gpu/kernels/exchange.hpp"

namespace kiln::gpu {
namespace {

constexpr int pitch = staging_bytes / 8 / 4;

int run_of(const Contraction& problem, int64_t parts) {
  const auto run = static_cast<int>(std::gcd(problem.columns, 8));
  if (parts > 1) return std::min(run, 4);
  const Operand& output = problem.operands.outputs[0];
  return output.width(static_cast<int>(problem.column_axes[0]), run);
}

/// Where a column is staged. Swapping the fours of the second half keeps runs of 8 out of each other's banks.
Code staged_at(Writer& w, const Code& row, const Code& column) {
  return w.index("{0} * {2} + ({1} ^ {1} >> 3 & 4)", row, column, pitch);
}

/// A chunk is 8 rows of up to 64 columns. They are numbered down the rows first.
class TileWriter {
 public:
  TileWriter(Writer& writer, const Contraction& problem, const WarpTile& tile, const Code& sums, const Code& staging)
      : w_(writer),
        problem_(problem),
        tile_(tile),
        sums_(sums),
        staging_(staging),
        width_(std::gcd(tile.columns, 64)),
        run_(std::min(run_of(problem, tile.parts), width_ / 4)),
        chunks_(2 * tile.bands * tile.columns / width_),
        lane_(w_.index("THREAD % {}", warp)),
        printer_(w_, problem.step.formula, problem.step.extents, problem.operands.inputs) {}

  /// Inputs are asked for a few chunks ahead, or each chunk would wait for its own.
  void write_unrolled() {
    const int ahead = run_ < 4 ? 1 : tile_.sums() > 96 ? 2 : 4;
    const auto corner = [&](int chunk) {
      const int strip = chunk / 2;
      return Corner{std::to_string(strip % tile_.bands * tile_.band_spacing + chunk % 2 * 8),
                    std::to_string(strip / tile_.bands * width_)};
    };
    for (int chunk = 0; chunk < std::min(ahead, chunks_); ++chunk) fetch(corner(chunk));
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      w_.line("__syncwarp();");
      stage(chunk);
      finish(corner(chunk));
      if (chunk + ahead < chunks_) fetch(corner(chunk + ahead));
    }
  }

  /// A long formula has time to wait for its inputs.
  void write_as_loop() {
    w_.line("#pragma unroll 1");
    const Writer::Scope strips = w_.block("for (int strip = 0; strip < {}; ++strip)", chunks_ / 2);
    const auto corner = [&](int half) {
      return Corner{w_.index("strip % {} * {} + {}", tile_.bands, tile_.band_spacing, half * 8),
                    w_.index("strip / {} * {}", tile_.bands, width_)};
    };
    for (int half = 0; half < 2; ++half) fetch(corner(half));
    for (int half = 0; half < 2; ++half) {
      w_.line("__syncwarp();");
      for (int strip = 0; strip < chunks_ / 2; ++strip) {
        const Writer::Scope its_turn = w_.block("{}if (strip == {})", strip ? "else " : "", strip);
        stage(2 * strip + half);
      }
      finish(corner(half));
    }
  }

 private:
  struct Corner {
    Code row, column;
  };

  std::vector<Results> results_of(const Corner& corner, const std::function<Codes(const Code&, const Code&)>& read) {
    std::vector<Results> results;
    for (int first = 0; first < 8 * width_; first += warp * run_) {
      const Code row = w_.sum(w_.index("{} * {} / {}", lane_, run_, width_), first / width_),
                 column = w_.sum(w_.index("{} * {} % {}", lane_, run_, width_), first % width_);
      problem_.add_results(w_, results, tile_.which, w_.sum(w_.sum(tile_.first_row, row), corner.row),
                           w_.sum(w_.sum(tile_.first_column, column), corner.column), read(row, column));
    }
    return results;
  }

  void fetch(const Corner& corner) {
    if (tile_.parts > 1) return;
    for (const Results& results : results_of(corner, [&](const Code&, const Code&) { return Codes(run_); }))
      for (const Operand* input : loaded_inputs(problem_)) printer_.fetch(*input, results.place);
  }

  void stage(int chunk) {
    const int strip = chunk / 2,
              first = (strip % tile_.bands * tile_.columns + strip / tile_.bands * width_) / 2 + chunk % 2 * 2;
    for (int column = 0; column < width_; column += 8)
      store_local(
          w_, staging_, staged_at(w_, w_.index("{} / 4", lane_), w_.index("{} % 4 * 2 + {}", lane_, column)),
          pack(w_, problem_.step.sum_type(),
               Codes{text("{}[{}]", sums_, first + column / 2), text("{}[{}]", sums_, first + column / 2 + 1)}));
  }

  void finish(const Corner& corner) {
    w_.line("__syncwarp();");
    const std::vector<Results> results = results_of(corner, [&](const Code& row, const Code& column) {
      Codes values;
      for (int first = 0; first < run_; first += 4) {
        const Packet packet = load_local(w_, staging_, problem_.step.sum_type(),
                                         staged_at(w_, row, w_.sum(column, first)), std::min(run_, 4));
        for (int i = 0; i < packet.count; ++i) values.push_back(packet.element(w_, i));
      }
      return values;
    });
    problem_.write(w_, results, tile_.parts, tile_.part);
  }

  Writer& w_;
  const Contraction& problem_;
  const WarpTile& tile_;
  const Code &sums_, &staging_;
  const int width_, run_, chunks_;
  const Code lane_;
  Printer printer_;
};

}  // namespace

std::vector<const Operand*> loaded_inputs(const Contraction& problem) {
  std::vector<const Operand*> inputs;
  for (const expr::Node& node : problem.step.formula.nodes)
    if (node.op == expr::Op::load && node.bits > 0) inputs.push_back(&problem.operands.inputs[node.bits]);
  return inputs;
}

void prefetch_inputs(Writer& w, const Contraction& problem, const WarpTile& tile, const Operand* but) {
  for (const Operand* input : tile.parts > 1 ? std::vector<const Operand*>() : loaded_inputs(problem)) {
    if (input == but || input->strides[problem.column_axes[0]] != 1 || !problem.has_plain_rows()) continue;
    const bool is_one_row = input->strides[problem.row_axes.back()] == 0;
    const Writer::Scope own = w.when({});
    const int line = 128 / size_of(input->dtype);
    for (int band = 0; band < (is_one_row ? 1 : tile.bands); ++band)
      for (int first = 0; first < tile.columns; first += 2 * line) {
        const Code row = w.index("{} + {} + THREAD % 16", tile.first_row, band * tile.band_spacing);
        const Code column =
            w.index("{} + lesser({} + THREAD / 16 % 2 * {}, {})", tile.first_column, first, line, tile.columns - 1);
        const Place place = {{problem.batch_axes, tile.which},
                             {problem.row_axes, w.or_zero(row, problem.rows)},
                             {problem.column_axes, w.or_zero(column, problem.columns)}};
        prefetch(w, *input, offset_of(w, problem.step.extents, *input, place), is_one_row ? 1 : 2);
      }
  }
}

void write_warp_tile(Writer& writer, const Contraction& problem, const WarpTile& tile, const Code& sums,
                     const Code& staging) {
  TileWriter tile_writer(writer, problem, tile, sums, staging);
  if (tile.parts == 1 && has_long_epilogue(problem))
    tile_writer.write_as_loop();
  else
    tile_writer.write_unrolled();
}

double epilogue_cycles(const Contraction& problem, int64_t parts) {
  const double accesses = parts > 1 ? 1 : static_cast<double>(1 + loaded_inputs(problem).size());
  return 2 + (parts > 1 ? 0 : problem.step.formula.cost() + accesses) + (8 + 4 * accesses) / run_of(problem, parts);
}

}  // namespace kiln::gpu
