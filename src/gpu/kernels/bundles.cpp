#include "gpu/kernels/bundles.hpp"

#include <bit>

namespace kiln::gpu {

// The table holds each bundle's matrix, and then each bundle's pairs.
Bundles::Bundles(const ops::Step& step)
    : pairs(step.extents[0] * step.extents[1]), step_(step), matrices_(step.sources[1].shape[0]) {
  rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(pairs * 5 / 4 / matrices_, 8, 128)));
  count = std::min(pairs, (pairs + matrices_ * (rows - 1)) / rows);
  if (count * (rows + 1) > (1 << 30)) unsupported("{} picked rows are too many for a GPU", pairs);
}

Code Bundles::matrix(Writer& w, const Code& bundle) const { return load(w, table(), bundle, 1).element(w, 0); }

Code Bundles::pair(Writer& w, const Code& bundle, const Code& row) const {
  const Code place = w.index("{} + {} * {} + {}", w.size(count), bundle, rows, w.or_zero(row, rows));
  return w.index("{} < {} ? {} : {}", row, rows, load(w, table(), place, 1).element(w, 0), w.size(pairs));
}

Operand Bundles::gathered() const {
  const int64_t pitch = round_up(step_.sources[0].shape[2], widest_access);
  return {scratch_operand(step_), step_.sources[0].dtype, {rows * pitch, pitch, 1}, widest_access};
}

// A block takes one matrix. The pairs that chose lower ones tell where its bundles may start, so no block needs
// another.
void Bundles::add_sort(Routine& routine, const Driver& driver) const {
  const auto wanted = static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(pairs / 8, 32, 512)));
  Writer w(driver, step_, "sort_rows", std::min(driver.capabilities.max_threads, wanted));
  const Operand indices = Operands(step_).sources.back();
  const auto each_pair = [&] {
    return w.block("for (Index pair = THREAD; pair < {}; pair += {})", w.size(pairs), w.threads);
  };
  // An index that is out of range is reported only after the run, so it must do no harm until then.
  const auto choice = [&] {
    const Code offset = w.offset("pair", step_.sources.back().shape, indices.strides);
    const Code index = load(w, indices, offset, 1).element(w, 0);
    return w.index("{0} < -{1} || {0} >= {1} ? 0 : {0} < 0 ? {0} + {1} : {0}", index, w.size(matrices_));
  };
  const Code lower = w.variable("int", "0"), own = w.variable("int", "0"), next = w.variable("int", "0");
  {
    const Writer::Scope counting = each_pair();
    w.line("{1} += {0} < BLOCK, {2} += {0} == BLOCK;", choice(), lower, own);
  }
  const Code counts = w.local_array("int", 2 * int64_t{w.threads});
  w.line("{0}[2 * THREAD] = {1}, {0}[2 * THREAD + 1] = {2}, {1} = {2} = 0;", counts, lower, own);
  w.line("SYNC();");
  w.line("for (int i = 0; i < {4}; ++i) {3} = i == THREAD ? {2} : {3}, {1} += {0}[2 * i], {2} += {0}[2 * i + 1];",
         counts, lower, own, next, w.threads);
  const auto first_bundle = [&](const Code& before, const Code& matrix) {
    return w.index("lesser({0}, ({0} + {1} * {2}) / {3})", before, matrix, rows - 1, rows);
  };
  const Code first = first_bundle(lower, "BLOCK"), end = first_bundle(w.sum(lower, own), "(BLOCK + 1)");
  const Code places = w.index("{} + {} * {}", w.size(count), first, rows);
  {
    const Writer::Scope placing = each_pair();
    const Writer::Scope ours = w.block("if ({} == BLOCK)", choice());
    store(w, table(), text("({} + {}++)", places, next), Codes{"pair"});
  }
  {
    const Writer::Scope each =
        w.block("for (Index i = THREAD; i < ({} - {}) * {}; i += {})", end, first, rows, w.threads);
    {
      const Writer::Scope starts = w.block("if (i % {} == 0)", rows);
      store(w, table(), w.index("{} + i / {}", first, rows), Codes{w.index("i < {} ? BLOCK : -1", own)});
    }
    const Writer::Scope unused = w.block("if (i >= {})", own);
    store(w, table(), w.sum(places, "i"), Codes{w.size(pairs)});
  }
  routine.scratch_bytes = gathered_start();
  routine.launches.push_back(w.finish(matrices_));
}

void Bundles::add_gather(Routine& routine, const Driver& driver) const {
  const ops::Source& x = step_.sources[0];
  const int64_t pitch = gathered().strides[1] * size_of(x.dtype), bytes = x.shape[2] * size_of(x.dtype);
  Writer w(driver, step_, "gather_rows", 128);
  const auto [bundle, row] = w.divide("BLOCK", rows);
  const Code picked = pair(w, bundle, row);
  w.line("if ({} == {}) return;", picked, w.size(pairs));
  const Code from = w.let("char*", "{} + (long){} * {}", w.pointer(0), w.divide(picked, x.shape[1]).second,
                          w.wide_size(x.strides[1] * size_of(x.dtype)));
  const Code to = w.let("auto", "{} + {} + (long)BLOCK * {}", w.pointer(table().number), w.wide_size(gathered_start()),
                        w.wide_size(pitch));
  w.line("for (Index i = THREAD * 16; i < {}; i += 128 * 16) *(uint4*)({} + i) = *(uint4*)({} + i);", w.size(bytes), to,
         from);
  routine.scratch_bytes = gathered_start() + count * rows * pitch;
  routine.launches.push_back(w.finish(count * rows));
}

}  // namespace kiln::gpu
