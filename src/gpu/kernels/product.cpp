#include "gpu/kernels/product.hpp"

#include "expr/codes.hpp"
#include "gpu/source/printer.hpp"

namespace kiln::gpu {
namespace {

Code decoded(Writer& writer, const Code& byte, DType format) {
  expr::Formula formula;
  const int result = convert(decode(formula.load(0, s8), format), f32).id;
  Printer printer(writer, formula, {}, {});
  return printer.value(result, {}, printer.given(byte));
}

}  // namespace

TileProduct::TileProduct(Writer& writer, const Tile& tile, DType type, bool rows_together)
    : w_(writer), tile_(tile), type_(type) {
  const int across = tile.column_threads();
  if (rows_together || across <= 8 || tile.threads() / across % 4 != 0) {
    row_thread_ = w_.index("THREAD / {}", across);
    column_thread_ = w_.index("THREAD % {}", across);
  } else {
    // 32 neighbours take 4 rows by 8 columns, which reads the least local memory.
    row_thread_ = w_.index("THREAD / {} * 4 + THREAD % 32 / 8", 4 * across);
    column_thread_ = w_.index("THREAD / 32 % {} * 8 + THREAD % 8", across / 8);
  }
}

Code TileProduct::line(const Code& thread, int i, int count, int lines) const {
  const int run = run_of(count);
  return w_.sum(w_.product(thread, run), i / run * (lines / count * run) + i % run);
}

std::vector<TileProduct::Fetched> TileProduct::fetch(const Matrix& matrix, int lines, const Code& depth,
                                                     const Code& end) {
  const int contiguous = matrix.is_along_depth ? tile_.depth : lines, elements = lines * tile_.depth;
  const int width = std::min({matrix.width, contiguous, std::max(elements / w_.threads, 1)});
  std::vector<Fetched> fetched;
  for (int first = 0; first < elements / width; first += w_.threads) {
    const Code number = w_.index("(uint)(THREAD + {}) % {}", first, elements / width);
    const Code inner = w_.index("(uint){} % {} * {}", number, contiguous / width, width),
               outer = w_.index("(uint){} / {}", number, contiguous / width);
    const Code &line = matrix.is_along_depth ? outer : inner, &step = matrix.is_along_depth ? inner : outer;
    const Code here = w_.sum(depth, step);
    const Code is_wanted =
        first + w_.threads <= elements / width ? "" : w_.let("bool", "THREAD < {}", elements / width - first);
    const auto [offset, inside, room] = matrix.find(line, here);
    const Code exists = w_.both(w_.both(is_wanted, w_.let("bool", "{} < {}", here, end)), inside);
    fetched.push_back({load(w_, matrix.operand, offset, width, exists),
                       w_.index("{} * {} + {}", step, Tile::pitch(lines), line), is_wanted, exists});
  }
  return fetched;
}

void TileProduct::deposit(const Matrix& matrix, int lines, const std::vector<Fetched>& fetched, const Code& array) {
  for (const auto& [packet, offset, is_wanted, exists] : fetched) {
    const Writer::Scope inside = w_.when(is_wanted);
    Codes values;
    for (int i = 0; i < packet.count; ++i) {
      const Code element = matrix.format ? decoded(w_, packet.element(w_, i), *matrix.format) : packet.element(w_, i);
      values.push_back(matrix.zero_point ? w_.let("int", "{} ? {} - ({}) : 0", exists, element, matrix.zero_point)
                                         : element);
    }
    const int run = matrix.is_along_depth ? 1 : run_of(packet.count);
    for (int i = 0; i < packet.count; i += run)
      store_local(w_, array, w_.sum(offset, matrix.is_along_depth ? i * Tile::pitch(lines) : i),
                  pack(w_, type_, std::span(values).subspan(i, run)));
  }
}

void TileProduct::multiply(const Code& sums, const Code& a, const Code& b) {
  const Writer::Scope steps =
      w_.device.is_cpu ? w_.block("for (int k = 0; k < {}; ++k)", tile_.depth) : w_.unrolled("k", tile_.depth);
  const auto read = [&](const Code& array, const Code& thread, int count, int lines) {
    Codes values;
    for (int i = 0; i < count; i += run_of(count)) {
      const Code offset = w_.index("k * {} + {}", Tile::pitch(lines), line(thread, i, count, lines));
      const Packet packet = load_local(w_, array, type_, offset, run_of(count));
      for (int j = 0; j < packet.count; ++j) values.push_back(packet.element(w_, j));
    }
    return values;
  };
  const Codes left = read(a, row_thread_, tile_.thread_rows, tile_.rows),
              right = read(b, column_thread_, tile_.thread_columns, tile_.columns);
  for (int i = 0; i < tile_.thread_rows; ++i)
    for (int turn = 0; turn < tile_.thread_columns; ++turn) {
      // To and fro, so that each instruction shares a factor with the one before.
      const int j = i % 2 ? tile_.thread_columns - 1 - turn : turn;
      w_.line(is_float(type_) ? "{0}[{1}] = fma({2}, {3}, {0}[{1}]);" : "{0}[{1}] += (uint)({2} * {3});", sums,
              i * tile_.thread_columns + j, left[i], right[j]);
    }
}

void TileProduct::add(const Code& sums, const std::variant<Matrix, Code>& a, const Matrix& b, const Code& first,
                      const Code& end, const std::function<void(const Code&)>& after_each_slice) {
  const Matrix* loaded = std::get_if<Matrix>(&a);
  const std::string_view word = size_of(type_) == 8 ? "ulong" : "uint";
  const auto stage = [&](const char* name, int lines, const Code& half) {
    const int size = tile_.depth * Tile::pitch(lines);
    return text("({} + {} * {})", w_.local_array(word, 2 * int64_t{size}, name), half, size);
  };
  const auto advance = [&](const Code& depth, const Code& half, const std::function<void()>& meanwhile) {
    const std::vector<Fetched> of_a = loaded ? fetch(*loaded, tile_.rows, depth, end) : std::vector<Fetched>();
    const std::vector<Fetched> of_b = fetch(b, tile_.columns, depth, end);
    meanwhile();
    if (loaded) deposit(*loaded, tile_.rows, of_a, stage("stage_a", tile_.rows, half));
    deposit(b, tile_.columns, of_b, stage("stage_b", tile_.columns, half));
    w_.line("SYNC();");
  };

  const Writer::Scope whole = w_.when({});
  advance(first, "0", [] {});
  const Code half = w_.variable("int", "0");
  w_.line("#pragma unroll 1");
  const Writer::Scope slices = w_.block("for (Index depth = {}; depth < {}; depth += {})", first, end, tile_.depth);
  advance(w_.sum("depth", tile_.depth), text("({} ^ 1)", half), [&] {
    multiply(sums,
             loaded ? stage("stage_a", tile_.rows, half)
                    : text("({} + (int)(depth - {}) * {})", std::get<Code>(a), first, Tile::pitch(tile_.rows)),
             stage("stage_b", tile_.columns, half));
  });
  w_.line("{} ^= 1;", half);
  if (after_each_slice) after_each_slice("depth");
}

}  // namespace kiln::gpu
