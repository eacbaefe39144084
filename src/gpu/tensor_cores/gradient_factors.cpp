#include "gpu/tensor_cores/gradient_factors.hpp"

#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {

FragmentFactors::FragmentFactors(Writer& writer, const GradientBlock& block, Code first_line, int others)
    : w_(writer), block_(block), first_line_(std::move(first_line)), others_(others) {
  for (int i = 0; i < 4 && !block.owns_keys; i += 2) statistics(i);
}

// Where the queries are the columns, a warp loads each one's statistics once and passes them around.
void FragmentFactors::fetch() {
  for (int first = 0; first < others_ && block_.owns_keys; first += 32)
    block_.statistics(w_.index("others + THREAD % 32 + {}", first));
}

std::array<Code, 2> FragmentFactors::statistics(int i) {
  if (!block_.owns_keys) return block_.statistics(line(i));
  std::array<Code, 2> values = block_.statistics(w_.index("others + THREAD % 32 + {}", i / 16 * 32));
  for (Code& value : values)
    value = w_.let("float", "__shfl_sync(~0U, {}, THREAD % 4 * 2 + {})", value, i % 16 / 4 * 8 + i % 2);
  return values;
}

std::array<Code, 2> FragmentFactors::packed(const std::array<Code, 2>& products, const TensorTypes& types) {
  std::array<Code, 2> factors = {w_.array("uint", others_ / 4, "0"), w_.array("uint", others_ / 4, "0")};
  for (const bool at_edge : {true, false}) {
    const Writer::Scope branch =
        at_edge ? w_.block("if (__any_sync(~0U, {}))", block_.is_at_edge(first_line_, 16, "others", others_))
                : w_.block("else");
    const auto factors_at = [&](int i) {
      return block_.factors({text("{}[{}]", products[0], i), text("{}[{}]", products[1], i)}, statistics(i), line(i),
                            w_.index("others + THREAD % 4 * 2 + {}", i / 4 * 8 + i % 2), at_edge);
    };
    for (int i = 0; i < others_ / 2; i += 2) {
      const auto low = factors_at(i), high = factors_at(i + 1);
      for (int j = 0; j < block_.gradients(); ++j)
        w_.line("{}[{}] = to_{}_pair({}, {});", factors[j], i / 2, types.a, low[j], high[j]);
    }
  }
  return factors;
}

void FragmentFactors::write(int gradient, const Code& sums, int columns) {
  for (int half = 0; half < 2; ++half) block_.write(gradient, line(2 * half), runs_of_row(w_, sums, columns, half));
}

}  // namespace kiln::gpu
