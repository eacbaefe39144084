#include "cpu/kernels/grouped.hpp"

#include <cstring>
#include <map>

#include "base/errors.hpp"
#include "base/memory.hpp"
#include "expr/scalar.hpp"
#include "graph/plan.hpp"

namespace kiln::cpu {
namespace {

using ops::Buffer;
using ops::Source;

constexpr int64_t most_batch_rows = 192;

class GroupedRoutine final : public graph::CpuRoutine {
 public:
  GroupedRoutine(const ops::Step& step, const graph::Target& target, int threads)
      : step_(step), operands_(step.sources.size() - 1), count_(step.extents[0] * step.extents[1]) {
    const int64_t most_rows = std::min(count_, most_batch_rows);
    int64_t bytes = 0;
    const auto reserve = [&](int64_t size) { return std::exchange(bytes, bytes + round_up(size, cache_line)); };
    order_at_ = reserve(count_ * int64_t{sizeof(Pick)});
    for (size_t i = 0; i < operands_; ++i)
      batches_at_.push_back(
          reserve(has_rows(i) ? most_rows * step.sources[i].shape[2] * size_of(step.sources[i].dtype) : 0));
    results_at_ = reserve(most_rows * step.extents[2] * size_of(step.outputs[0].dtype));
    workspace_at_ = bytes;

    // A batch is filled up to the next of these sizes, each about a fifth larger than the last.
    for (int64_t rows = most_rows; rows > 0; rows -= std::max<int64_t>(rows / 6, 1)) {
      const graph::Plan& plan = plans_.try_emplace(rows, product_of(rows), target, threads, nullptr).first->second;
      bytes = std::max(bytes, workspace_at_ + plan.workspace_bytes());
    }
    scratch_bytes = round_up(ceil_div(bytes, threads), cache_line);  // It takes all the threads' scratch as one.
    threaded = true;
  }

  void run(const int64_t* operands, const graph::RunContext& context) const override {
    const auto address = [&](size_t operand, const ops::Access& access, const Dims& index) {
      return reinterpret_cast<std::byte*>(operands[operand]) + offset_of(index, access.strides) * size_of(access.dtype);
    };
    const Source& indices = step_.sources.back();
    const ops::Access& output = step_.outputs[0];
    const std::span order(reinterpret_cast<Pick*>(context.scratch + order_at_), count_);
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t row = i / step_.extents[0], pick = i % step_.extents[0];
      const int64_t index =
          expr::integer_of(indices.dtype, expr::load_element(indices.dtype, address(operands_, indices, {pick, row})));
      order[i] = {index < 0 ? index + step_.sources[1].shape[0] : index, row, pick};
    }
    std::ranges::sort(order, {}, [](const Pick& pick) { return std::tie(pick.matrix, pick.row, pick.pick); });

    View inputs[graph::max_operands / 8];
    const View results{context.scratch + results_at_};
    for (auto next = order.begin(); next != order.end();) {
      const int64_t matrix = next->matrix;
      const int64_t left = std::ranges::upper_bound(order, matrix, {}, &Pick::matrix) - next;
      const std::span batch(next, ceil_div(left, ceil_div(left, most_batch_rows)));
      const auto& [rows, plan] = *plans_.lower_bound(std::ssize(batch));
      for (size_t i = 0; i < operands_; ++i) {
        const Source& source = step_.sources[i];
        inputs[i].data = has_rows(i) ? context.scratch + batches_at_[i] : address(i, source, {matrix});
        for (int64_t row = 0; row < rows && has_rows(i); ++row)
          copy_row(source.dtype, source.shape[2],
                   address(i, source, {matrix, batch[std::min(row, std::ssize(batch) - 1)].row}), source.strides[2],
                   context.scratch + batches_at_[i] + row * source.shape[2] * size_of(source.dtype), 1);
      }
      plan.run({inputs, operands_}, {&results, 1}, context.scratch + workspace_at_, context.executor, nullptr);
      const std::byte* result = context.scratch + results_at_;
      for (const Pick& pick : batch) {
        copy_row(output.dtype, step_.extents[2], result, 1, address(operands_ + 1, output, {pick.pick, pick.row}),
                 output.strides[2]);
        result += step_.extents[2] * size_of(output.dtype);
      }
      next += std::ssize(batch);
    }
  }

  std::string plan() const override {
    return text("sorted by matrix, batches of up to {} rows", plans_.rbegin()->first);
  }

 private:
  struct Pick {
    int64_t matrix, row, pick;
  };

  static void copy_row(DType dtype, int64_t count, const std::byte* from, int64_t from_stride, std::byte* to,
                       int64_t to_stride) {
    const int64_t run = from_stride == 1 && to_stride == 1 ? count : 1, size = size_of(dtype);
    for (int64_t i = 0; i < count; i += run)
      std::memcpy(to + i * to_stride * size, from + i * from_stride * size, run * size);
  }

  /// Whether a source has a row for each of x's. The others belong to the matrices.
  bool has_rows(size_t source) const {
    const auto& coding = step_.as<ops::GroupedMatmul>()->product.coding;
    return source == 0 || (coding && coding->has_row_scales && source + 1 == operands_);
  }

  /// One batch times one matrix. Each source is an input.
  ops::Schedule product_of(int64_t rows) const {
    ops::Schedule schedule;
    ops::Step step{step_.as<ops::GroupedMatmul>()->product, {rows, step_.extents[2]}};
    for (size_t i = 0; i < operands_; ++i) {
      Source& source = step.sources.emplace_back(step_.sources[i]);
      source.shape.erase(0), source.strides.erase(0);
      if (has_rows(i)) source.shape[0] = rows, source.strides = row_major_strides(source.shape);
      static_cast<ops::Access&>(source) =
          schedule.add_buffer({.kind = Buffer::Kind::input, .port = static_cast<int>(i)}, source.dtype, source.strides);
    }
    const int result = schedule.add_nest(std::move(step), step_.outputs[0].dtype, {0, 1}).operands[0].buffer;
    schedule.buffers[result] = {.kind = Buffer::Kind::output};
    return schedule;
  }

  const ops::Step step_;
  const size_t operands_;                 ///< The product's sources.
  const int64_t count_;                   ///< Of picks.
  std::map<int64_t, graph::Plan> plans_;  ///< By their rows.
  std::vector<int64_t> batches_at_;
  int64_t order_at_ = 0, results_at_ = 0, workspace_at_ = 0;
};

}  // namespace

std::shared_ptr<const graph::Routine> make_grouped_matmul(const ops::Step& step, const graph::Target& target,
                                                          int threads) {
  return std::make_shared<const GroupedRoutine>(step, target, threads);
}

}  // namespace kiln::cpu
