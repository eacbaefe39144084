#include "gpu/kernels/exchange.hpp"

#include <bit>

namespace kiln::gpu {
namespace {

using expr::Reducer;

constexpr std::string_view cluster_functions = R"(
FUNCTION void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
FUNCTION void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
template <class T> FUNCTION T* in_block(T* local, int rank) {
  T* remote; asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank)); return remote; }
)";

class Exchanger {
 public:
  Exchanger(Writer& writer, const Team& team, const Reduction& reduction, Codes& values)
      : w_(writer),
        team_(team),
        reduction_(reduction),
        type_(reduction.type == boolean ? "int" : type_name(reduction.type)),
        values_(values),
        count_(static_cast<int>(values.size())) {
    for (Code& value : values) value = writer.variable(type_, value);
  }

  void by_warps() {
    shuffle(std::min(team_.size, warp));
    const int warps = static_cast<int>(ceil_div(team_.size, warp)), parts = warps * w_.cluster;
    if (parts == 1) return;
    const int teams = w_.threads / team_.size;
    const Code shared = w_.local_array(type_, count_ * teams * parts);
    const auto row = [&](int i) { return text("{} + ({} + THREAD / {}) * {}", shared, i * teams, team_.size, parts); };
    const Code own_part = text("THREAD % {} / {}", team_.size, warp);
    if (team_.in_loop) w_.line("SYNC();");
    if (w_.cluster > 1) w_.line("if (!has_met) cluster_wait(), has_met = true;");
    for (int i = 0; i < count_; ++i) {
      if (w_.cluster == 1)
        w_.line("if (THREAD % {} == 0) ({})[{}] = {};", warp, row(i), own_part, values_[i]);
      else
        w_.line("if (THREAD % {0} < {1}) in_block({2}, THREAD % {0})[BLOCK % {1} * {3} + {4}] = {5};", warp, w_.cluster,
                row(i), warps, own_part, values_[i]);
    }
    w_.line(w_.cluster == 1 ? "SYNC();" : "cluster_arrive(), cluster_wait();");
    const int lanes = std::min(static_cast<int>(std::bit_ceil<unsigned>(parts)), warp);
    for (int i = 0; i < count_; ++i)
      for (int first = 0; first < parts; first += lanes) {
        const Code part = w_.variable(type_, text("THREAD % {0} + {1} < {2} ? ({3})[THREAD % {0} + {1}] : {4}", lanes,
                                                  first, parts, row(i), reduction_.identity()));
        w_.line("{} = {};", values_[i], first ? reduction_.combined(values_[i], part) : part);
      }
    shuffle(lanes);
  }

  /// Which threads make a sub-group is the driver's choice, so this serves only a team that is the whole block.
  void by_sub_groups() {
    const Code shared = scratch(count_ * w_.threads);
    for (int i = 0; i < count_; ++i) {
      w_.line("{0} = sub_group_reduce_{1}({0});", values_[i], reduction_.reducer == Reducer::sum ? "add" : "max");
      w_.line("if (get_sub_group_local_id() == 0) {}[{} + get_sub_group_id()] = {};", shared, i * w_.threads,
              values_[i]);
    }
    w_.line("SYNC();");
    gather(shared, "0", "1", "(int)get_num_sub_groups()");
  }

  void by_local_memory() {
    const int spacing = team_.is_adjacent ? 1 : w_.threads / team_.size;
    const Code member = w_.let("int", "THREAD / {} % {}", spacing, team_.size);
    const Code leader = w_.let("int", "THREAD - {} * {}", member, spacing);
    const Code shared = scratch(count_ * w_.threads);
    const auto publish = [&] {
      for (int i = 0; i < count_; ++i) w_.line("{}[{} + THREAD] = {};", shared, i * w_.threads, values_[i]);
    };
    publish();
    w_.line("SYNC();");
    // In a large team, a few first gather every so many of the others.
    const int few = team_.size <= 8 ? team_.size : team_.size <= 64 ? 4 : 16;
    if (few < team_.size) {
      {
        const Writer::Scope gatherers = w_.block("if ({} < {})", member, few);
        gather(shared, "THREAD", std::to_string(few * spacing),
               text("({} - {}) / {}", team_.size + few - 1, member, few));
        publish();
      }
      w_.line("SYNC();");
    }
    gather(shared, leader, std::to_string(spacing), std::to_string(few));
  }

 private:
  void shuffle(int lanes) {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      for (const Code& value : values_) {
        const Code other = w_.variable(type_, text("__shfl_xor_sync(~0U, {}, {})", value, distance));
        w_.line("{} = {};", value, reduction_.combined(value, other));
      }
  }

  /// One array serves all of a kernel's exchanges, so its last readers must be done.
  Code scratch(int count) {
    w_.line("SYNC();");
    return text("((LOCAL {}*){})", type_,
                w_.local_array("uint", count * std::max(size_of(reduction_.type) / 4, 1), "exchange"));
  }

  void gather(const Code& shared, const Code& first, const Code& step, const Code& count) {
    for (int i = 0; i < count_; ++i) w_.line("{} = {}[{} + {}];", values_[i], shared, i * w_.threads, first);
    const Writer::Scope others = w_.block("for (int other = 1; other < {}; ++other)", count);
    for (int i = 0; i < count_; ++i) {
      const Code part = w_.variable(type_, text("{}[{} + {} + other * {}]", shared, i * w_.threads, first, step));
      w_.line("{} = {};", values_[i], reduction_.combined(values_[i], part));
    }
  }

  Writer& w_;
  const Team& team_;
  const Reduction& reduction_;
  std::string_view type_;
  Codes& values_;
  int count_;
};

}  // namespace

Code Reduction::identity() const {
  expr::Formula unused;
  return literal(type, expr::identity(reducer, unused, type).node().bits);
}

Code Reduction::combined(const Code& state, const Code& x) const {
  if (reducer == Reducer::sum || reducer == Reducer::product) {
    const char symbol = reducer == Reducer::sum ? '+' : '*';
    if (is_float(type)) return text("{} {} {}", state, symbol, x);
    return text("({0})((u{0}){1} {2} (u{0}){3})", type_name(type), state, symbol, x);
  }
  const bool is_min = reducer == Reducer::min;
  if (type == boolean) return text("({} {} {})", state, is_min ? '&' : '|', x);
  if (!is_float(type) || reducer == Reducer::fast_max)
    return text("{}{}({}, {})", is_float(type) ? "f" : "", is_min ? "min" : "max", state, x);
  if (type == f32) return text("{}_or_nan({}, {})", is_min ? "min" : "max", state, x);
  return text("({0} {2} {1} || {0} != {0} ? {0} : {1})", state, x, is_min ? '<' : '>');
}

Codes exchange(Writer& writer, const Team& team, const Reduction& reduction, Codes values) {
  Exchanger exchanger(writer, team, reduction, values);
  const bool has_builtin =
      reduction.reducer == Reducer::sum ? is_float(reduction.type) : reduction.reducer == Reducer::fast_max;
  if (team.size * writer.cluster == 1) return values;
  if (writer.device.is_cuda() && team.is_adjacent)
    exchanger.by_warps();
  else if (writer.device.has_sub_groups && team.size == writer.threads && has_builtin)
    exchanger.by_sub_groups();
  else
    exchanger.by_local_memory();
  return values;
}

void begin_cluster(Writer& writer) {
  writer.define(cluster_functions);
  // A block's memory may be written only once that block has started.
  writer.line(R"(asm volatile("barrier.cluster.arrive.relaxed;");)");
  writer.line("bool has_met = false;");
}

}  // namespace kiln::gpu
