#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

constexpr std::string_view functions = R"(
// Copies `size` bytes and fills the rest with zeros.
template <int bytes> FUNCTION void copy_async(uint to, const char* from, int size) {
  if (bytes == 16) asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(size));
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" :: "r"(to), "l"(from), "r"(size), "n"(bytes));
}
#define LOAD_MATRICES(name, variant) FUNCTION uint4 name(uint from) { uint4 x; \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(from)); return x; }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_turned_matrices, ".trans")
)";

}  // namespace

Code begin_dynamic_memory(Writer& w, int bytes) {
  w.dynamic_bytes = bytes;
  w.line("extern __shared__ __align__(1024) char dynamic[];");
  return w.let("uint", "(uint)__cvta_generic_to_shared(dynamic)");
}

void SharedTile::fill(Writer& w, const Code& address, const Matrix& matrix, const Code& first, const Code& end) const {
  w.define(functions);
  const int width = matrix.width, across = (is_along_depth ? depth : lines) / width, runs = lines * depth / width;
  for (int start = 0; start < runs; start += w.threads) {
    // Where the threads cover whole rows, a thread's runs differ only in their row, and share what depends on the rest.
    const bool is_even = w.threads % across == 0;
    const Code number = w.index("THREAD + {}", is_even ? 0 : start);
    const Code inner = w.index("(uint){} % {} * {}", number, across, width),
               outer = w.index("(uint){} / {} + {}", number, across, is_even ? start / across : 0);
    const Code here = w.sum(first, is_along_depth ? inner : outer);
    const auto [offset, inside, room] = matrix.find(is_along_depth ? outer : inner, here);
    Code count = is_along_depth ? w.index("lesser({} - {}, {})", end, here, width) : std::to_string(width);
    if (!room.empty()) count = w.index("greater(lesser({}, {}), 0)", count, room);
    const Code exists = w.both(w.let("bool", "{} < {}", here, end), inside);
    const Writer::Scope wanted = w.when(start + w.threads <= runs ? "" : text("THREAD < {}", runs - start));
    w.line("copy_async<{0}>({1} + {2} * {3} + {4} * {5}, {6} + (long)({7} ? {8} : 0) * {5}, {7} ? {9} * {5} : 0);",
           width * element_bytes, address, outer, pitch(), inner, element_bytes, w.pointer(matrix.operand.number),
           exists, offset, count);
  }
}

Code SharedTile::fragment(Writer& w, const Code& address, const Code& line, int depth_index) const {
  const Code own = is_along_depth
                       ? w.let("uint", "THREAD % 16 * {} + THREAD / 16 % 2 * 16", pitch())
                       : w.let("uint", "(THREAD % 8 + THREAD / 16 % 2 * 8) * {} + THREAD / 8 % 2 * 16", pitch());
  return load_fragment(w,
                       text("{} + {} + {} * {} + {}", address, own, line, is_along_depth ? pitch() : element_bytes,
                            depth_index * (is_along_depth ? element_bytes : pitch())),
                       !is_along_depth);
}

Code load_fragment(Writer& w, const Code& address, bool turns) {
  w.define(functions);
  return w.variable("uint4", text("load{}_matrices({})", turns ? "_turned" : "", address));
}

void commit_copies(Writer& w) { w.line(R"(asm volatile("cp.async.commit_group;" ::: "memory");)"); }

void await_copies(Writer& w, int pending) {
  w.line(R"(asm volatile("cp.async.wait_group {};" ::: "memory");)", pending);
}

void multiply(Writer& w, const TensorTypes& types, const Code& sums, int first, const Code& a, const Code& b_low,
              const Code& b_high) {
  w.define(text(R"(FUNCTION void multiply({0}* d, uint4 a, uint b0, uint b1) {{
  asm("mma.sync.aligned.m16n8k{1}.row.col.{2}.{3}.{4}.{2} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+{5}"(d[0]), "+{5}"(d[1]), "+{5}"(d[2]), "+{5}"(d[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}}
)",
                type_name(types.sum), types.depth(), types.sum, types.a, types.b, types.sum == f32 ? 'f' : 'r'));
  w.line("multiply({} + {}, {}, {}, {});", sums, first, a, b_low, b_high);
}

void multiply_fragments(Writer& w, const TensorTypes& types, const Code& sums, int first, const Code& a,
                        const Code& b) {
  multiply(w, types, sums, first, a, b + ".x", b + ".z");
  multiply(w, types, sums, first + 4, a, b + ".y", b + ".w");
}

void multiply_tiles(Writer& w, const TensorTypes& types, const Code& sums, const SharedTile& a, const Code& a_address,
                    const Code& line, const SharedTile& b, const Code& b_address) {
  for (int k = 0; k < b.depth; k += 16) {
    const Code band = a.fragment(w, a_address, line, k);
    for (int first = 0; first < b.lines; first += 16)
      multiply_fragments(w, types, sums, first / 2, band, b.fragment(w, b_address, std::to_string(first), k));
  }
}

void multiply_held(Writer& w, const TensorTypes& types, const Code& sums, const Code& a, const SharedTile& b,
                   const Code& b_address, const Code& line, int lines) {
  for (int k = 0; k < b.depth; k += 16)
    for (int first = 0; first < lines; first += 16)
      multiply_fragments(w, types, sums, first / 2,
                         text("make_uint4({0}[{1}], {0}[{1} + 1], {0}[{1} + 2], {0}[{1} + 3])", a, k / 4),
                         b.fragment(w, b_address, w.index("lesser({}, {})", w.sum(line, first), b.lines - 16), k));
}

std::vector<std::pair<Code, Codes>> runs_of_row(Writer& w, const Code& sums, int columns, int half) {
  const Code is_odd = w.let("bool", "THREAD & 1");
  std::vector<std::pair<Code, Codes>> runs;
  for (int column = 0; column < columns; column += 16) {
    Codes run(4);
    for (int i = 0; i < 2; ++i) {
      const Code left = text("{}[{}]", sums, column / 2 + 2 * half + i),
                 right = text("{}[{}]", sums, column / 2 + 4 + 2 * half + i);
      const Code got = w.variable("float", text("__shfl_xor_sync(~0U, {} ? {} : {}, 1)", is_odd, left, right));
      run[i] = w.variable("float", text("{} ? {} : {}", is_odd, got, left));
      run[i + 2] = w.variable("float", text("{} ? {} : {}", is_odd, right, got));
    }
    runs.emplace_back(w.index("THREAD % 2 * 8 + THREAD / 2 % 2 * 4 + {}", column), run);
  }
  return runs;
}

}  // namespace kiln::gpu
