// The map and reduce nests: the choice of axes, and the tasks.
#pragma once

#include "cpu/kernels/loops_kernel.hpp"
#include "cpu/kernels/routine.hpp"

namespace kiln::cpu {

class LoopsRoutine final : public TaskRoutine {
 public:
  LoopsRoutine(ops::Step step, int threads);
  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override;
  std::string plan() const override;

  /// Runs every task on this thread, for nests that use this one inside their own tasks.
  void run_all(const Pointer* operands, Pointer scratch) const {
    for (int64_t task = 0; task < tasks; ++task) run_task(task, operands, scratch);
  }

 private:
  static constexpr int max_reduced_loops = 4;
  static constexpr int max_arguments =
      16 + graph::max_operands * (LoopsKernelSpec::first_reduced_step + max_reduced_loops);

  int choose_kernel(const ops::Step& step, const std::vector<ops::Access>& operands);
  void choose_tasks(const ops::Step& step, int threads);
  void run_staged(const Kernel& kernel, int64_t* arguments, int64_t groups, int64_t rows, int64_t columns) const;

  LoopsKernelSpec spec_;
  KernelPointer kernel_, last_rows_kernel_;
  std::vector<int64_t> arguments_;
  std::vector<Dims> outer_steps_;  ///< For each operand, in bytes.
  Dims outer_extents_;
  int lanes_ = 1;

  bool transposes_ = false, spreads_groups_ = false, stages_ = false;
  int64_t rows_ = 1, columns_ = 1;
  int64_t outer_count_ = 1, outer_parts_ = 1, row_parts_ = 1, column_parts_ = 1;
};

/// An operand of a LoopsRoutine that another nest calls, and gives the address.
inline ops::Access in_memory(DType dtype, const Dims& strides) { return {0, dtype, 0, strides}; }

using Copier = std::unique_ptr<const LoopsRoutine>;
/// Copies elements, and converts them. With a `scale_stride`, its second operand has a factor for each row of codes.
Copier copier(const Dims& extents, const ops::Access& from, const ops::Access& to,
              std::optional<int64_t> scale_stride = {}, DType format = f32);

}  // namespace kiln::cpu
