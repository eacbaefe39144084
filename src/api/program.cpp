#include <cstdio>
#include <cstring>
#include <kiln/program.hpp>

#include "api/planner.hpp"
#include "api/stages.hpp"
#include "api/views.hpp"
#include "api/workspaces.hpp"
#include "base/cache.hpp"
#include "base/executor.hpp"
#include "base/float_mode.hpp"
#include "base/settings.hpp"
#include "cpu/target.hpp"
#include "gpu/runner.hpp"
#include "gpu/target.hpp"
#include "graph/bands.hpp"
#include "graph/constants.hpp"
#include "graph/fusion.hpp"
#include "graph/lowering.hpp"
#include "graph/patterns.hpp"
#include "graph/plan.hpp"
#include "graph/relocation.hpp"
#include "graph/repeat.hpp"
#include "graph/segments.hpp"
#include "ops/cache.hpp"

namespace kiln {
namespace {

constexpr size_t plan_cache_bytes = 256 << 20;

std::vector<Port> ports_of(const ops::Network& network, const std::vector<ops::Network::Port>& ports) {
  const std::vector<bool> written = ops::written_nodes(network);
  std::vector<Port> result;
  for (const auto& [name, node] : ports)
    result.push_back({name, network.nodes[node].type.dtype, network.nodes[node].type.shape,
                      written[node] && &ports == &network.inputs});
  return result;
}

Tensor copy_with_strides(View view) {
  if (element_count(view.shape) == 0) return Tensor::copy_of(view);
  const Range reach = reach_of(view.shape, view.strides);
  const View source = view;
  const Tensor memory(view.dtype, {reach.size()});
  view.data = static_cast<std::byte*>(memory.data()) - reach.first * size_of(view.dtype);
  copy(source, view);
  return {view, memory.owner()};
}

void log_steps(const std::vector<StepInfo>& steps) {
  for (const StepInfo& step : steps)
    std::fputs(text("kiln: {:9.3f} ms  {:9} {}  {}  [{}]\n", step.seconds * 1e3, step.nest, step.operators,
                    step.problem, step.plan)
                   .c_str(),
               stderr);
}

}  // namespace

class Program::Impl {
 public:
  /// A plan, and the layouts that it gives the outputs.
  struct Planned {
    std::vector<View> outputs;
    graph::Plan plan;
    size_t bytes() const { return plan.bytes(); }
  };

  Impl(const std::shared_ptr<ops::Network>& network, Device device, const CompileOptions& options,
       const std::vector<int>& weights)
      : inputs(ports_of(*network, network->inputs)),
        outputs(ports_of(*network, network->outputs)),
        device(device),
        driver_(is_host(device) ? nullptr : &gpu::driver_of(device)),
        runner_(driver_ ? std::make_unique<const gpu::Runner>(*driver_) : nullptr),
        options_(options),
        target_(driver_ ? gpu::make_target(*driver_, options, cpu::make_target(options)) : cpu::make_target(options)),
        stages_(stages_of(*network)),
        network_(prepared(network)),
        lowerer_(network_) {
    lowerer_.weights = weights;
  }

  bool needs_elements(size_t input) const { return lowerer_.needs_elements(static_cast<int>(input)); }

  /// With no `given` outputs, the plan chooses their layouts.
  std::shared_ptr<const Planned> plan_for(Views views, const Views* given, const RunOptions& run_options) const {
    require(views.size() == inputs.size(), "given {} inputs, expected {}", views.size(), inputs.size());
    if (stages_) unsupported("this program waits for its own results, so it can't be planned ahead of a run");
    if (driver_ && gpu::is_forked()) gpu::driver_of(device);  // Refuses, and says why.
    const int threads = driver_ ? 1 : thread_count(run_options);
    Key key;
    key << threads;
    for (size_t i = 0; i < views.size(); ++i) {
      add_to_key(key, views[i]);
      if (lowerer_.needs_elements(static_cast<int>(i))) add_elements_to_key(key, i, views[i], run_options);
    }
    Aliasing aliasing = Aliasing::none;
    if (given) {
      require(given->size() == outputs.size(), "given {} outputs, expected {}", given->size(), outputs.size());
      for (const View& view : *given) add_to_key(key << starts_a_line(view), view);
      aliasing = aliasing_of(views, *given, key);
      key << static_cast<int64_t>(aliasing);
    }
    return plans_.get(key, [&] { return make_plan(views, given, aliasing, threads); });
  }

  void run(const std::shared_ptr<const Planned>& planned, Views input_views, Views output_views,
           const RunOptions& run_options) const {
    check_addresses("input", inputs, input_views);
    check_addresses("output", outputs, output_views);
    std::vector<StepInfo> logged;
    std::vector<StepInfo>* profile = run_options.profile ? run_options.profile : verbose_ ? &logged : nullptr;
    if (driver_) {
      check_buffers("input", inputs, input_views);
      check_buffers("output", outputs, output_views);
      if (!run_options.profile && profile && driver_->check_queue(run_options.queue)) profile = nullptr;
      runner_->run({planned, &planned->plan}, input_views, output_views, run_options.queue, profile);
    } else {
      const Workspaces::Loan workspace(workspaces_, planned->plan.workspace_bytes());
      planned->plan.run(input_views, output_views, workspace.data(), executor_of(run_options), profile);
    }
    if (verbose_ && profile) log_steps(*profile);
  }

  Tensor allocate_for_run(View layout, const RunOptions& run_options) const {
    const int64_t bytes = element_count(layout.shape) * size_of(layout.dtype);
    const std::shared_ptr<void> memory = driver_ ? driver_->allocate(bytes, !run_options.queue) : allocate(bytes);
    layout.data = memory.get();
    return {layout, memory};
  }

  /// A run's inputs or outputs, with stand-ins on the device for those that RunOptions::copies_host_tensors covers.
  class Staged {
   public:
    enum class Role : uint8_t { inputs, outputs, layouts };

    Staged(const Impl& program, Views given, Role role, const RunOptions& options)
        : views(given), queue_(options.queue) {
      if (!options.copies_host_tensors || !program.driver_) return;
      views = moved_ = {given.begin(), given.end()};
      for (size_t i = 0; i < given.size(); ++i) {
        const bool is_input = role != Role::outputs && i < program.inputs.size();
        if (!is_host(given[i].device) || (is_input && program.lowerer_.needs_elements(static_cast<int>(i)))) continue;
        moved_[i] = dense_layout(given[i], program.device);
        if (role == Role::layouts) continue;
        moved_[i] = stand_ins_.emplace_back(program.allocate_for_run(moved_[i], options));
        if (is_input) copy(given[i], moved_[i], queue_);
        if (!is_input || program.inputs[i].is_written) written_.emplace_back(moved_[i], given[i]);
      }
    }

    void copy_back() const {
      for (const auto& [stand_in, original] : written_) copy(stand_in, original, queue_);
    }

    Views views;

   private:
    void* queue_;
    std::vector<View> moved_;
    std::vector<Tensor> stand_ins_;
    std::vector<std::pair<View, View>> written_;
  };

  /// Whether the host has to see results on the way. Then there is no plan for the whole, and only this runs it.
  bool has_stages() const { return stages_ != nullptr; }
  std::vector<Tensor> run_stages(Views views, const Views* given, const RunOptions& run_options) const {
    require(views.size() == inputs.size(), "given {} inputs, expected {}", views.size(), inputs.size());
    for (size_t i = 0; i < views.size(); ++i)
      check_view("input", inputs[i], views[i], is_host(views[i].device) ? Device::cpu() : device);
    check_addresses("input", inputs, views);
    return stages_->run(views, given, run_options);
  }

  std::vector<Dims> output_orders(Views views) const {
    require(views.size() == inputs.size(), "given {} inputs, expected {}", views.size(), inputs.size());
    for (size_t i = 0; i < views.size(); ++i) check_input(i, views[i]);
    const FloatMode mode(false);
    std::vector<Dims> orders;
    for (const Port& port : outputs) orders.push_back(identity_order(port.shape.size()));
    if (!has_stages()) lowerer_.lower(views, {}, &orders);
    return orders;
  }

  bool is_captured() const { return runner_ && runner_->is_captured(); }

  const std::vector<Port> inputs, outputs;
  const Device device;

 private:
  static Executor& executor_of(const RunOptions& options) {
    return options.executor ? *options.executor : default_executor();
  }

  int thread_count(const RunOptions& run_options) const {
    int threads = options_.threads;
    if (threads == 0 || run_options.executor)
      threads = std::min(threads ? threads : max_workers, executor_of(run_options).concurrency());
    return std::clamp(threads, 1, max_workers);
  }

  /// Takes the network's work, if it has to be cut into segments.
  std::unique_ptr<const Stages> stages_of(ops::Network& network) const {
    if (!graph::needs_segments(network)) return nullptr;
    graph::fold_constants(network, *target_, thread_count({}));
    return std::make_unique<const Stages>(std::exchange(network, {}), device, options_);
  }

  std::shared_ptr<const ops::Network> prepared(const std::shared_ptr<ops::Network>& network) const {
    graph::prepare_constants(*network, *target_, thread_count({}));
    return network;
  }

  static void add_to_key(Key& key, const View& view) {
    key << (static_cast<int64_t>(view.dtype) | static_cast<int64_t>(view.device.kind) << 8 |
            int64_t{view.device.index} << 16)
        << view.shape << view.strides;
    if (!is_host(view.device)) key << alignment_of(view);
  }

  void check_buffers(std::string_view role, const std::vector<Port>& ports, Views views) const {
    for (size_t i = 0; i < views.size(); ++i) {
      if (is_host(views[i].device) || element_count(views[i].shape) == 0) continue;
      try {
        if (const auto bytes = driver_->buffer_bytes(views[i].data)) check_inside(views[i], *bytes);
      } catch (const Error& error) {
        fail(error.kind(), "{} '{}': {}", role, ports[i].name, error.what());
      }
    }
  }

  void add_elements_to_key(Key& key, size_t port, const View& view, const RunOptions& run_options) const {
    check_input(port, view);
    if (!is_host(view.device)) {
      require(!driver_->check_queue(run_options.queue),
              "a size depends on input '{}', so it must be on the CPU while a graph is captured", inputs[port].name);
      driver_->finish(run_options.queue);
    }
    const Tensor elements = Tensor::copy_of(view);
    for (int64_t i = 0; i < elements.size(); ++i) {
      int64_t word = 0;
      std::memcpy(&word, static_cast<const std::byte*>(elements.data()) + i * size_of(view.dtype), size_of(view.dtype));
      key << word;
    }
  }

  View allocated_layout(Views views, const ops::TensorType& type) const {
    const int rank = type.shape.size();
    const bool channels_last = options_.keep_channels_last && rank >= 3 && !views.empty() &&
                               views[0].shape.size() == rank && views[0].shape[1] > 1 && views[0].strides[1] == 1 &&
                               element_count(subrange(views[0].shape, 2, rank)) > 1;
    return {nullptr, type.dtype, type.shape,
            dense_strides(type.shape, channels_last ? channels_last_order(rank) : identity_order(rank)), device};
  }

  /// An input that sizes depend on is read on the host, so it may be given there.
  void check_input(size_t port, const View& view) const {
    const bool stays_on_host = is_host(view.device) && lowerer_.needs_elements(static_cast<int>(port));
    check_view("input", inputs[port], view, stays_on_host ? Device::cpu() : device);
  }

  void check_output(int port, const View& view, const Dims& shape) const {
    check_view("output", {outputs[port].name, outputs[port].dtype, shape}, view, device);
    for (int axis = 0; axis < shape.size() && element_count(shape) > 0; ++axis)
      require(shape[axis] == 1 || view.strides[axis] != 0,
              "output '{}' has stride 0 on axis {}, so its elements overlap", outputs[port].name, axis);
  }

  /// Tells a GPU's kernels how the caller's tensors are aligned. An input on the host is part of the plan's key, and so
  /// a constant to them.
  static void place_ports(ops::Schedule& schedule, Views input_views, Views output_views) {
    using Kind = ops::Buffer::Kind;
    for (ops::Buffer& buffer : schedule.buffers) {
      if (buffer.kind != Kind::input && buffer.kind != Kind::output) continue;
      const View& view = (buffer.kind == Kind::input ? input_views : output_views)[buffer.port];
      if (is_host(view.device))
        buffer = {.kind = Kind::constant, .tensor = copy_with_strides(view)};
      else
        buffer.alignment = alignment_of(view);
    }
  }

  std::shared_ptr<const Planned> make_plan(Views views, const Views* given, Aliasing aliasing, int threads) const {
    for (size_t i = 0; i < views.size(); ++i) check_input(i, views[i]);
    const FloatMode mode(false);
    // Outputs that overlap inputs are computed elsewhere, and copied once nothing reads the inputs any more.
    const bool staged = aliasing == Aliasing::any;
    std::vector<View> layouts(outputs.size());
    std::vector<std::pair<ops::Field, ops::Access>> last_copies;
    ops::Schedule schedule = lowerer_.lower(views, [&](ops::Schedule& schedule, int port, const ops::TensorType& type) {
      if (given) check_output(port, (*given)[port], type.shape);
      const View& layout = layouts[port] = given ? (*given)[port] : allocated_layout(views, type);
      const bool overlaps = aliasing != Aliasing::none && overlaps_any(layout, views);
      const ops::Access output =
          schedule.add_buffer({.kind = ops::Buffer::Kind::output,
                               .port = port,
                               .is_aligned = !given || (!overlaps && starts_a_line(layout))},
                              type.dtype, broadcast_strides(type.shape, layout.strides, type.shape));
      if (!staged || !overlaps) return output;
      const ops::Access stage = schedule.temporary(type.dtype, type.shape, memory_order(type.shape, layout.strides));
      last_copies.emplace_back(ops::Field::load(stage, type.shape), output);
      return stage;
    });

    for (const auto& [stage, output] : last_copies) schedule.buffers[stage.operands[0].buffer].is_kept = true;
    graph::fuse_steps(schedule, *target_);
    graph::relocate_copied_buffers(schedule);
    graph::split_into_bands(schedule, target_->cache_bytes());
    if (threads > 1) graph::group_loops(schedule, *network_);
    for (const auto& [stage, output] : last_copies) schedule.store_into(stage, output);
    if (driver_) place_ports(schedule, views, given ? *given : Views(layouts));
    const bool in_place = aliasing == Aliasing::same_elements;
    const std::vector<ops::Buffer> buffers = in_place ? schedule.buffers : std::vector<ops::Buffer>();
    auto planned = std::make_shared<const Planned>(
        Planned{std::move(layouts), {std::move(schedule), *target_, threads, network_.get()}});
    return in_place && !is_safe_in_place(planned->plan, buffers, views, *given)
               ? make_plan(views, given, Aliasing::any, threads)
               : planned;
  }

  const gpu::Driver* const driver_;
  const std::unique_ptr<const gpu::Runner> runner_;
  const CompileOptions options_;
  const bool verbose_ = settings().verbose;
  const std::unique_ptr<const graph::Target> target_;
  const std::unique_ptr<const Stages> stages_;
  const std::shared_ptr<const ops::Network> network_;
  graph::Lowerer lowerer_;

  mutable Cache<Planned> plans_{plan_cache_bytes};
  mutable Workspaces workspaces_;
};

Device Program::device() const { return impl_->device; }
const std::vector<Port>& Program::inputs() const { return impl_->inputs; }
const std::vector<Port>& Program::outputs() const { return impl_->outputs; }
bool Program::is_captured() const { return impl_->is_captured(); }

using Staged = Program::Impl::Staged;

void Program::run(Views inputs, Views outputs, const RunOptions& options) const {
  if (impl_->has_stages()) return impl_->run_stages(inputs, &outputs, options), void();
  const Staged in(*impl_, inputs, Staged::Role::inputs, options), out(*impl_, outputs, Staged::Role::outputs, options);
  impl_->run(impl_->plan_for(in.views, &out.views, options), in.views, out.views, options);
  in.copy_back();
  out.copy_back();
}

std::vector<Tensor> Program::run_with(Views inputs, const RunOptions& options) const {
  if (impl_->has_stages()) return impl_->run_stages(inputs, nullptr, options);
  const Staged in(*impl_, inputs, Staged::Role::inputs, options);
  const auto planned = impl_->plan_for(in.views, nullptr, options);
  std::vector<View> views = planned->outputs;
  std::vector<Tensor> tensors;
  tensors.reserve(views.size());
  for (View& view : views) {
    const View& made =
        tensors.emplace_back(options.allocate ? options.allocate(view) : impl_->allocate_for_run(view, options));
    if (options.allocate) check_allocated(made, view);
    view = made;
  }
  impl_->run(planned, in.views, views, options);
  in.copy_back();
  return tensors;
}

std::vector<Dims> Program::output_shapes(Views inputs) const {
  std::vector<Dims> shapes;
  if (impl_->has_stages()) {
    for (const Tensor& tensor : run(inputs)) shapes.push_back(tensor.shape());
    return shapes;
  }
  const auto planned = impl_->plan_for(inputs, nullptr, {});
  for (const View& view : planned->outputs) shapes.push_back(view.shape);
  return shapes;
}

std::vector<Dims> Program::output_orders(Views inputs) const { return impl_->output_orders(inputs); }

std::vector<StepInfo> Program::explain(Views inputs, const RunOptions& options) const {
  if (impl_->has_stages()) {
    std::vector<StepInfo> steps;
    run_with(inputs, {.executor = options.executor, .profile = &steps, .queue = options.queue});
    for (StepInfo& step : steps) step.start = step.seconds = 0;
    return steps;
  }
  const Staged in(*impl_, inputs, Staged::Role::layouts, options);
  return impl_->plan_for(in.views, nullptr, options)->plan.explain();
}

namespace {

std::shared_ptr<const Program::Impl> compile_network(ops::Network& source, bool consume, Device device,
                                                     const CompileOptions& options,
                                                     const std::vector<int>& weights = {}) {
  if (is_host(device) && device.index != 0)
    unsupported("compile: the device is '{}', but there is one CPU", device.name());
  require(!source.outputs.empty(), "compile: the graph has no outputs");
  require(options.threads >= 0, "compile: threads is {}, expected 0 or more", options.threads);
  const FloatMode mode(false);
  const std::shared_ptr<ops::Network> network = graph::rewrite_patterns(source);
  if (consume) source = {};
  return std::make_shared<const Program::Impl>(network, device, options, weights);
}

}  // namespace

Program program_of(const std::shared_ptr<ops::Network>& network, Device device, const CompileOptions& options) {
  return Program(std::make_shared<const Program::Impl>(network, device, options, std::vector<int>()));
}

Program compile(const Graph& graph, Device device, const CompileOptions& options) {
  return Program(compile_network(*graph.network(), false, device, options));
}

Program compile(Graph&& graph, Device device, const CompileOptions& options) {
  return Program(compile_network(*graph.network(), true, device, options));
}

Planner make_planner(Graph&& graph, const CompileOptions& options, const std::vector<int>& weights) {
  const auto program = compile_network(*graph.network(), true, Device::cpu(), options, weights);
  for (int input : weights)
    require(input >= 0 && input < std::ssize(program->inputs), "the weights include input {}, but there are {}", input,
            program->inputs.size());
  for (size_t i = 0; i < program->inputs.size(); ++i)
    if (!program->has_stages() && program->needs_elements(i))
      unsupported("a size depends on input '{}', so it can't be planned ahead", program->inputs[i].name);
  return [program](Views inputs, Views outputs, Executor* executor) {
    const auto planned = program->plan_for(inputs, &outputs, {.executor = executor});
    return std::shared_ptr<const graph::Plan>(planned, &planned->plan);
  };
}

}  // namespace kiln
