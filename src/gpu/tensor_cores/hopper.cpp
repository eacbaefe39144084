#include "gpu/tensor_cores/hopper.hpp"

namespace kiln::gpu {
namespace {

constexpr std::string_view functions = R"(
FUNCTION void set_up_barrier(uint barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(count));
}
FUNCTION void await_barrier(uint barrier, int phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :: "r"(barrier), "r"(phase) : "memory");
}
FUNCTION void expect_bytes(uint barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}
FUNCTION void arrive(uint barrier, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               :: "r"(barrier), "r"((int)wanted) : "memory");
}
FUNCTION void arrive_in_block(uint barrier, int rank, bool wanted) {
  asm volatile("{ .reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0; @p mapa.shared::cluster.u32 remote, %0, %1;"
               "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" :: "r"(barrier), "r"(rank), "r"((int)wanted) : "memory");
}
FUNCTION bool is_elected() {
  int chosen; asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen)); return chosen;
}
FUNCTION void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// The address, the bytes between panels, 1024 bytes for 8 rows, and the swizzle of 128 bytes.
FUNCTION ulong descriptor(uint address, int spacing) {
  return (ulong)(64 | 1 << 30) << 32 | (address >> 4 & 0x3fff | spacing >> 4 << 16);
}
)";

/// Such as "%3, %4".
std::string operands_from(int first, int count) {
  std::string list;
  for (int i = 0; i < count; ++i) list += text("{}%{}", i ? ", " : "", first + i);
  return list;
}

std::string inputs_of(const Box& box) {
  std::string inputs = text(R"("l"(&{}))", box.map);
  for (const Code& coordinate : box.coordinates) inputs += text(R"(, "r"((int)({})))", coordinate);
  for (const Code& offset : box.offsets) inputs += text(R"(, "h"((ushort)({})))", offset);
  return inputs;
}

}  // namespace

std::optional<Tiles> Tiles::of(const Operand& operand, const Dims& shape, int inner_axis, const Dims& outer_axes,
                               const Dims& batch_axes) {
  const int bytes = size_of(operand.dtype);
  const Dims outer = permuted(shape, outer_axes);
  const auto merged = reshaped_strides(outer, permuted(operand.strides, outer_axes), {element_count(outer)});
  if (!merged || operand.width(inner_axis, widest_access) * bytes != widest_access) return std::nullopt;
  // An axis of size 1 still needs a stride that is aligned.
  const int64_t outer_stride = element_count(outer) > 1 ? (*merged)[0] : round_up(shape[inner_axis], widest_access);
  Tiles tiles{operand.number,
              {bytes, {shape[inner_axis], element_count(outer)}, {bytes, outer_stride * bytes}},
              permuted(shape, batch_axes)};
  for (int i = 0; i < batch_axes.size(); ++i) {
    if (operand.strides[batch_axes[i]] == 0) continue;
    tiles.mapped_axes.push_back(i);
    tiles.map.sizes.push_back(shape[batch_axes[i]]);
    tiles.map.strides.push_back(operand.strides[batch_axes[i]] * bytes);
  }
  const bool fits = tiles.map.sizes.size() <= 5 && std::ranges::max(tiles.map.sizes) < (1 << 30) &&
                    std::ranges::min(tiles.map.strides) > 0 && std::ranges::max(tiles.map.strides) < int64_t{1} << 40;
  return fits ? std::optional(tiles) : std::nullopt;
}

Box Tiles::box(Writer& w, int panel_rows, const Code& which, const Code& inner, const Code& outer) const {
  TensorMap boxed = map;
  boxed.box = {panel_bytes / map.element_bytes, panel_rows};
  const Codes batch = w.unravel(which, batch_extents);
  Box box{w.tensor_map(operand, boxed), {inner, outer}};
  for (int64_t axis : mapped_axes) box.coordinates.push_back(batch[axis]);
  return box;
}

void Box::load(Writer& w, const Code& to, const Code& barrier, int mask) const {
  const auto rank = static_cast<int>(coordinates.size());
  std::string inputs = text(R"("r"((uint)({})), "r"({}), {})", to, barrier, inputs_of(*this)), rest;
  if (!offsets.empty()) rest = ", {" + operands_from(3 + rank, rank - 2) + "}";
  if (mask) inputs += text(R"(, "h"((ushort){}))", mask), rest += text(", %{}", 3 + rank + offsets.size());
  w.line(R"(asm volatile("cp.async.bulk.tensor.{}d.shared::cluster.global{}.mbarrier::complete_tx::bytes{} ")"
         R"("[%0], [%2, {{{}}}], [%1]{};" :: {} : "memory");)",
         rank, offsets.empty() ? "" : ".im2col", mask ? ".multicast::cluster" : "", operands_from(3, rank), rest,
         inputs);
}

void Box::prefetch(Writer& w) const {
  w.line(R"(asm volatile("cp.async.bulk.prefetch.tensor.{}d.L2.global [%0, {{{}}}];" :: {});)", coordinates.size(),
         operands_from(1, static_cast<int>(coordinates.size())), inputs_of(*this));
}

void Box::store(Writer& w, const Code& from) const {
  w.line(R"(asm volatile("cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group [%1, {{{}}}], [%0]; ")"
         R"("cp.async.bulk.commit_group;" :: "r"({}), {} : "memory");)",
         coordinates.size(), operands_from(2, static_cast<int>(coordinates.size())), from, inputs_of(*this));
}

Ring::Ring(Writer& writer, Code barriers, int stages, int emptying_warps)
    : w_(writer),
      barriers_(std::move(barriers)),
      stage_(w_.variable("int", "0")),
      phase_(w_.variable("int", "0")),
      stages_(stages) {
  w_.define(functions);
  const Writer::Scope each = w_.block("for (int i = 0; i < {} && THREAD == 0; ++i)", stages);
  w_.line("set_up_barrier({0} + 16 * i, 1), set_up_barrier({0} + 16 * i + 8, {1});", barriers_,
          emptying_warps * w_.cluster);
}

Code Ring::begin_filling(int bytes) const {
  Code full = w_.variable("uint", text("{} + 16 * {}", barriers_, stage_));
  w_.line("await_barrier({0} + 8, {1} ^ 1), expect_bytes({0}, {2});", full, phase_, bytes);
  return full;
}

void Ring::await_full() const { w_.line("await_barrier({} + 16 * {}, {});", barriers_, stage_, phase_); }

void Ring::release(int back) const {
  const Code empty =
      text("{} + 8 + 16 * {}", barriers_, back ? text("({0} ? {0} - 1 : {1})", stage_, stages_ - 1) : stage_);
  w_.line(w_.cluster == 1 ? "arrive({}, THREAD % 32 < {});" : "arrive_in_block({}, THREAD % 32, THREAD % 32 < {});",
          empty, w_.cluster);
}

void Ring::advance() const { w_.line("if (++{0} == {2}) {0} = 0, {1} ^= 1;", stage_, phase_, stages_); }

void Ring::skip(const Code& count) const {
  w_.line("{0} += {3}, {1} ^= {0} / {2} & 1, {0} %= {2};", stage_, phase_, stages_, count);
}

void specialize_warps(Writer& w, bool shifts_registers, const std::function<void()>& produce,
                      const std::function<void(const Code&)>& consume) {
  w.line(R"(asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");)");
  w.line(w.cluster > 1 ? "sync_cluster();" : "SYNC();");
  w.begin();
  // The shuffle tells the compiler that a whole warp agrees.
  const Code warp_number = w.let("int", "__shfl_sync(~0U, THREAD / 32, 0)"),
             group = w.let("int", "{} / 4", warp_number);
  // With one consumer, two blocks share the registers.
  const int consumers = w.threads / warp_group - 1, kept = std::array{24, 40, 32}[consumers - 1];
  // A block must outlive the arrivals that the others send it.
  const auto end = [&] { w.line(w.cluster > 1 ? "sync_cluster();" : ""); };
  {
    const Writer::Scope first = w.block("if ({} == 0)", group);
    if (shifts_registers) w.line(R"(asm volatile("setmaxnreg.dec.sync.aligned.u32 {};");)", kept);
    {
      const Writer::Scope one = w.when(warp_number + " == 0 && is_elected()");
      produce();
    }
    w.line("__syncwarp();");
    end();
  }
  const Writer::Scope others = w.block("else");
  if (shifts_registers) w.line(R"(asm volatile("setmaxnreg.inc.sync.aligned.u32 {};");)", consumers == 3 ? 160 : 232);
  consume(w.let("int", "{} - 1", group));
  end();
}

void begin_turns(Writer& w, const Code& consumer) {
  const Writer::Scope second = w.block("if ({} == 1)", consumer);
  pass_turn(w, consumer);
}

void await_turn(Writer& w, const Code& consumer) {
  w.line(R"(asm volatile("bar.sync %0, {};" :: "r"(1 + {}) : "memory");)", 2 * warp_group, consumer);
}

void pass_turn(Writer& w, const Code& consumer) {
  w.line(R"(asm volatile("bar.arrive %0, {};" :: "r"(2 - {}) : "memory");)", 2 * warp_group, consumer);
}

Code Panels::descriptor(int depth_bytes, int element_bytes) const {
  const int further = is_along_depth ? depth_bytes / panel_bytes * spacing + depth_bytes % panel_bytes
                                     : depth_bytes / element_bytes * panel_bytes;
  return text("descriptor({}, {}) + {}", address, is_along_depth ? 16 : spacing, further / 16);
}

void GroupProduct::start(Writer& w, const Code& sums, int first, const Code& a, const Code& b, const Code& adds) const {
  const int count = columns / 2, a_count = is_a_in_registers ? 4 : 1;
  const std::string name = text("multiply_{}{}", columns, is_a_in_registers ? "_from_registers" : "");
  std::string outputs, options = types.sum == f32 ? ", 1, 1" : "";
  for (int i = 0; i < count; ++i) outputs += text(R"({}"+{}"(d[{}]))", i ? ", " : "", types.sum == f32 ? 'f' : 'r', i);
  if (types.can_transpose())
    options += text(is_a_in_registers ? ", {1:d}" : ", {0:d}, {1:d}", is_a_turned, is_b_turned);
  w.define(text(R"(FUNCTION void {}({}* d, {} a, ulong b, int adds) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{} "
               "{{{}}}, {}, %{}, p{}; }}"
               : {}
               : {}, "l"(b), "r"(adds));
}}
)",
                name, type_name(types.sum), is_a_in_registers ? "const uint*" : "ulong", count + a_count + 1, columns,
                types.depth(), types.sum, types.a, types.b, operands_from(0, count),
                text(is_a_in_registers ? "{{{}}}" : "{}", operands_from(count, a_count)), count + a_count, options,
                outputs, is_a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))"));
  w.line("{}({} + {}, {}, {}, {});", name, sums, first, a, b, adds);
}

void begin_products(Writer& w) { w.line(R"(asm volatile("wgmma.fence.sync.aligned;" ::: "memory");)"); }
void commit_products(Writer& w) { w.line(R"(asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");)"); }

void await_products(Writer& w, int pending) {
  w.line(R"(asm volatile("wgmma.wait_group.sync.aligned {};" ::: "memory");)", pending);
}

void pin(Writer& w, const Code& array, int count, DType type) {
  const Writer::Scope each = w.unrolled("i", count);
  w.line(R"(asm volatile("" : "+{}"({}[i]) :: "memory");)", type == f32 ? 'f' : 'r', array);
}

}  // namespace kiln::gpu
