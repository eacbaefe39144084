// The scatter nest in plain C++. It is bound by memory.
#include <cmath>

#include "ops/host.hpp"

namespace kiln::ops {
namespace {

template <class T, class Merge>
void merge_run(T* to, int64_t to_step, const T* from, int64_t from_step, int64_t count, Merge merge) {
  if (to_step == 1 && from_step == 1) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = merge(to[i], from[i]);
  } else if (to_step == 1 && from_step == 0) {
    const T only = *from;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = merge(to[i], only);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = merge(to[i * to_step], from[i * from_step]);
  }
}

constexpr auto replace = [](auto, auto update) { return update; };

class ScatterPart {
 public:
  ScatterPart(const Step& step, std::span<std::byte* const, 4> operands, int64_t part, int64_t parts)
      : step_(step), operands_(operands), axis_(step.as<Scatter>()->axis) {
    const Dims order = memory_order(step.extents, step.outputs[0].strides);
    cut_ = inner_ = static_cast<int>(order[0]);
    for (int64_t axis : order) {
      if (step.extents[cut_] < parts && step.extents[axis] > step.extents[cut_]) cut_ = static_cast<int>(axis);
      if (step.extents[axis] > 1) inner_ = static_cast<int>(axis);
    }
    own_ = part_of(step.extents[cut_], parts, part);
  }

  template <class T, class Merge>
  void run(Merge merge) const {
    const Source &x = step_.sources[0], &indices = step_.sources[1], &updates = step_.sources[2];
    const Dims& strides = step_.outputs[0].strides;
    T* const target = reinterpret_cast<T*>(operands_[3]);
    for_each_run(x.shape, true, [&](const Dims& index, int64_t count) {
      merge_run(target + offset_of(index, strides), strides[inner_],
                reinterpret_cast<const T*>(operands_[0]) + offset_of(index, x.strides), x.strides[inner_], count,
                replace);
    });

    const Dims across = replaced(strides, 1U << axis_, 0);
    const Range places = cut_ == axis_ ? own_ : Range{0, step_.extents[axis_]};
    const bool moves_together = inner_ != axis_ && indices.strides[inner_] == 0;
    for_each_run(updates.shape, cut_ != axis_, [&](const Dims& index, int64_t count) {
      const T* from = reinterpret_cast<const T*>(operands_[2]) + offset_of(index, updates.strides);
      T* to = target + offset_of(index, across);
      const int64_t first = offset_of(index, indices.strides);
      for (int64_t i = 0; i < (moves_together ? 1 : count); ++i) {
        const int64_t at = first + i * indices.strides[inner_];
        const int64_t place = indices.dtype == s32 ? reinterpret_cast<const int32_t*>(operands_[1])[at]
                                                   : reinterpret_cast<const int64_t*>(operands_[1])[at];
        if (place < places.first || place >= places.end) continue;
        T* landing = to + i * across[inner_] + place * strides[axis_];
        if (moves_together)
          merge_run(landing, across[inner_], from, updates.strides[inner_], count, merge);
        else
          *landing = merge(*landing, from[i * updates.strides[inner_]]);
      }
    });
  }

  /// Integers add and multiply as unsigned ones, which wrap.
  template <class T, class Wrapping = T>
  void run_reducer(expr::Reducer reducer) const {
    if (reducer == expr::Reducer::sum) return run<Wrapping>(std::plus<>());
    if (reducer == expr::Reducer::product) return run<Wrapping>(std::multiplies<>());
    if (reducer == expr::Reducer::max) return run<T>([](T a, T b) { return a < b || std::isnan(b) ? b : a; });
    run<T>([](T a, T b) { return b < a || std::isnan(b) ? b : a; });
  }

 private:
  /// Visits the runs along the inner axis: all, or only those of this part.
  void for_each_run(Dims shape, bool only_own, const std::function<void(const Dims&, int64_t)>& visit) const {
    const int64_t first = only_own ? own_.first : 0;
    if (only_own) shape[cut_] = std::min(shape[cut_], own_.end) - first;
    if (shape[cut_] <= 0) return;
    const int64_t count = std::exchange(shape[inner_], 1);
    Dims index = Dims::filled(shape.size(), 0);
    do {
      index[cut_] += first;
      visit(index, count);
      index[cut_] -= first;
    } while (next_index(index, shape));
  }

  const Step& step_;
  std::span<std::byte* const, 4> operands_;
  int axis_, cut_, inner_;
  Range own_;  ///< Along the cut axis of the result.
};

}  // namespace

void scatter_part(const Step& step, std::span<std::byte* const, 4> operands, int64_t part, int64_t parts) {
  const ScatterPart work(step, operands, part, parts);
  const DType dtype = step.outputs[0].dtype;
  if (const auto reducer = step.as<Scatter>()->reducer) {
    if (dtype == f32) return work.run_reducer<float>(*reducer);
    if (dtype == f64) return work.run_reducer<double>(*reducer);
    if (dtype == s32) return work.run_reducer<int32_t, uint32_t>(*reducer);
    return work.run_reducer<int64_t, uint64_t>(*reducer);
  }
  switch (size_of(dtype)) {
    case 1: return work.run<uint8_t>(replace);
    case 2: return work.run<uint16_t>(replace);
    case 4: return work.run<uint32_t>(replace);
    default: return work.run<uint64_t>(replace);
  }
}

}  // namespace kiln::ops
