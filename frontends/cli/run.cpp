// kiln run and kiln explain.
#include <cctype>
#include <set>

#include "commands.hpp"
#include "npy.hpp"
#include "report.hpp"
#include "tensors.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

onnx::Model load(const ModelCommand& command) {
  const Stopwatch stopwatch;
  auto model = onnx::Model::load(command.path, Device::parse(command.target.device), command.target.options);
  fmt::print("model    {}, loaded in {}\n", printable(command.path), duration(stopwatch.seconds()));
  return model;
}

std::vector<Tensor> moved_to(Device device, std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors)
    if (tensor.view().device != device) tensor = Tensor::copy_of(tensor, device);
  return tensors;
}

/// A short, plain name that stays in its folder and is not yet `taken`, even where case is ignored.
std::string file_name(const std::string& output, std::set<std::string>& taken) {
  std::string stem = output.substr(0, 200);
  for (char& c : stem)
    if (!std::isalnum(static_cast<unsigned char>(c)) && c != '.' && c != '-') c = '_';
  if (stem.empty() || stem[0] == '.' || stem[0] == '-') stem.insert(0, "_");
  for (int copy = 1;; ++copy) {
    std::string name = copy == 1 ? stem + ".npy" : fmt::format("{}_{}.npy", stem, copy);
    if (taken.insert(lower_case(name)).second) return name;
  }
}

void report_outputs(const Ports& ports, const std::vector<Tensor>& outputs, const std::filesystem::path& folder) {
  if (!folder.empty()) create_directories(folder);
  std::set<std::string> taken;
  for (size_t i = 0; i < outputs.size(); ++i) {
    std::string line =
        fmt::format("{}: {}", printable(ports[i].name), describe(outputs[i].dtype(), outputs[i].shape()));
    if (!folder.empty()) {
      const std::filesystem::path path = folder / file_name(ports[i].name, taken);
      write_npy(path, outputs[i]);
      line += ", written to " + printable(path.string());
    }
    fmt::print("output   {}\n", line);
  }
}

}  // namespace

bool run(const RunCommand& command) {
  const onnx::Model model = load(command);
  const auto expected = assign(command.expected, model.outputs(), "output");
  const Device device = Device::parse(command.target.device);
  const std::vector<Tensor> input_tensors = moved_to(device, prepare_inputs(model.inputs(), command.inputs));
  const std::vector<View> inputs(input_tensors.begin(), input_tensors.end());

  const Stopwatch stopwatch;
  const Program program = model.program(inputs);
  const std::vector<Tensor> output_tensors = program.run(inputs);
  synchronize(device);
  const double first_run = stopwatch.seconds();
  const std::vector<Tensor> results = moved_to(Device::cpu(), output_tensors);
  report_outputs(model.outputs(), results, command.output_folder);

  bool all_agree = true;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!expected[i]) continue;
    const Comparison comparison = compare(results[i], read_tensor(*expected[i]), command.tolerance);
    fmt::print("check    {}: {} ({})\n", printable(model.outputs()[i].name), comparison.agrees ? "agrees" : "DIFFERS",
               comparison.summary);
    all_agree &= comparison.agrees;
  }

  const std::vector<View> outputs(output_tensors.begin(), output_tensors.end());
  const auto run_and_wait = [&] {
    program.run(inputs, outputs);
    synchronize(device);
  };
  run_and_wait();  // Given outputs have a plan of their own.
  const Timing timing = measure(run_and_wait, command.repetition);
  fmt::print("latency  {} (median of {}; fastest {}, first run {})\n", duration(timing.median), timing.runs,
             duration(timing.fastest), duration(first_run));
  if (command.profile) {
    const Steps steps = profile(program, inputs, outputs, command.repetition);
    print_profile(steps);
    write_trace(command.trace, steps);
    fmt::print("\ntrace    {}\n", printable(command.trace));
  }
  return all_agree;
}

void explain(const ModelCommand& command) {
  const onnx::Model model = load(command);
  const std::vector<Tensor> tensors = prepare_inputs(model.inputs(), command.inputs);
  const std::vector<View> inputs(tensors.begin(), tensors.end());
  print_plans(model.program(inputs).explain(inputs, {.copies_host_tensors = true}));
}

}  // namespace kiln::cli
