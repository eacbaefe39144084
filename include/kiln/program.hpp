#pragma once

#include <functional>
#include <initializer_list>
#include <kiln/graph.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kiln {

class Executor;  // See <kiln/advanced.hpp>.

struct CompileOptions {
  /// The most threads that one run uses; 0 leaves it to the executor (by default OMP_NUM_THREADS, or every core).
  int threads = 0;
  /// Convolutions multiply and add as their definition does: no Winograd transform.
  bool direct_arithmetic = false;
  /// If the first input is channels-last, so are the outputs of its rank that `run` allocates.
  bool keep_channels_last = false;
  /// Denormal inputs and results count as zero, which is faster on some CPUs.
  bool flush_denormals = false;
  /// On a GPU with tensor cores: products of f32 may keep only 10 bits of each factor's fraction (TF32).
  bool allow_tf32 = false;
  /// On a GPU: time each step's strategies when it is planned, and remember the quickest on disk.
  bool tune = false;
  /// On a GPU: words from a step's plan, such as "tile=64x64 split=2". Each step that has such a strategy takes it.
  std::string strategy = {};
};

/// An input or output of a program. Its shape may hold `dynamic` sizes.
struct Port {
  std::string name;
  DType dtype;
  Dims shape;
  bool is_written = false;  ///< Of an input: whether it holds a key or value cache, which a run writes into.
};

/// One fused step of a program, planned for particular input shapes.
struct StepInfo {
  std::string nest;       ///< The loop nest, such as "contract".
  std::string operators;  ///< What was fused into it, such as "matmul+add+gelu".
  std::string label;      ///< Graph::set_label's text for its main operator.
  std::string problem;    ///< Its sizes.
  std::string plan;       ///< Its algorithm and tiles.
  int64_t tasks = 1;      ///< The pieces that threads share out.
  double flops = 0;       ///< Counted as the operator's definition does.
  double bytes = 0;       ///< Each operand, once.
  double start = 0;       ///< In a profile: seconds since the run began.
  double seconds = 0;     ///< In a profile: how long it took.
};

struct RunOptions {
  Executor* executor = nullptr;              ///< Where threads come from; by default, OpenMP.
  std::vector<StepInfo>* profile = nullptr;  ///< Receives each step with its time.
  /// On a GPU: the CUDA stream or in-order cl_command_queue that takes the work; by default, the device's own.
  void* queue = nullptr;
  /// On a GPU: tensors on the CPU are copied there and, if the run writes them, back. The run waits for those copies.
  bool copies_host_tensors = false;
  /// Makes each output of `run_with`, given its type, shape, dense strides and device. Its data starts on 64 bytes.
  std::function<Tensor(const View& layout)> allocate = {};
};

/// A list of tensors for the length of one call: braces, a vector, an array or a span of views.
class Views : public std::span<const View> {
 public:
  using std::span<const View>::span;
  Views(std::initializer_list<View> views) : std::span<const View>(views.begin(), views.size()) {}
};

/// A compiled graph. It is immutable: any number of threads may run it at once.
class KILN_API Program {
 public:
  class Impl;
  explicit Program(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

  Device device() const;
  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  /// Whether a run has been captured into a CUDA graph, which then must not outlive this program.
  bool is_captured() const;

  /// Writes into the caller's tensors, which may have any strides and may overlap the inputs.
  /// On a GPU it returns once the work is queued.
  void run(Views inputs, Views outputs, const RunOptions& options = {}) const;
  /// Allocates the outputs, row-major, and returns them.
  std::vector<Tensor> run(Views inputs) const { return run_with(inputs, {}); }
  std::vector<Tensor> run_with(Views inputs, const RunOptions& options) const;

  /// An input's data may be null here, unless a size depends on it or the program has segments (docs/control.md).
  std::vector<Dims> output_shapes(Views inputs) const;
  /// For each output, the order of its axes in memory, outermost first, in which it is cheapest to write.
  std::vector<Dims> output_orders(Views inputs) const;
  std::vector<StepInfo> explain(Views inputs, const RunOptions& options = {}) const;

 private:
  std::shared_ptr<const Impl> impl_;
};

/// Folds constants and packs weights. Steps are planned, and their code generated, when a shape is first run.
KILN_API Program compile(const Graph& graph, Device device = Device::cpu(), const CompileOptions& options = {});
/// The same, but empties the graph and frees each weight as it is packed, which halves the peak of memory.
KILN_API Program compile(Graph&& graph, Device device = Device::cpu(), const CompileOptions& options = {});

}  // namespace kiln
