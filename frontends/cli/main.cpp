// The kiln command's arguments.
#include <CLI/CLI.hpp>
#include <cstdio>

#include "problem.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

/// An option that takes one value each time that it is given, so that it never swallows the model's path.
void add_list(CLI::App& app, const std::string& names, std::vector<std::string>& values, const std::string& form,
              const std::string& help) {
  app.add_option(names, values, help)->type_name(form)->allow_extra_args(false);
}

void add_target(CLI::App& app, Target& target) {
  app.add_option("-d,--device", target.device, "cpu, cuda or opencl, with an optional :N")->capture_default_str();
  app.add_option("-t,--threads", target.options.threads, "The most threads to use; by default, every core")
      ->check(CLI::Range(0, 4096));
  app.add_flag("--direct", target.options.direct_arithmetic, "Convolve by the definition, with no Winograd transform");
  app.add_flag("--tf32", target.options.allow_tf32, "On a GPU: let tensor cores multiply f32 at 10 bits of fraction");
  app.add_flag("--tune", target.options.tune, "On a GPU: time each step's strategies, and remember the quickest");
  app.add_option("--strategy", target.options.strategy, "On a GPU: words from a plan, for each step that has them")
      ->type_name("WORDS");
}

void add_repetition(CLI::App& app, Repetition& repetition) {
  auto* runs =
      app.add_option("-n,--runs", repetition.runs, "Time exactly this many runs")->check(CLI::Range(1, 10'000'000));
  app.add_option("--seconds", repetition.seconds, "Time runs for about this long")
      ->check(CLI::Range(0.0, 3600.0))
      ->capture_default_str()
      ->excludes(runs);
}

void add_model(CLI::App& app, ModelCommand& command) {
  app.add_option("model", command.path, "An ONNX file")->required();
  add_list(app, "-i,--input", command.inputs.files, "[NAME=]FILE", "Read an input from a .npy or .pb file");
  add_list(app, "-s,--shape", command.inputs.shapes, "[NAME=]SHAPE",
           "Generate an input of a shape such as 1x3x224x224");
  add_list(app, "--size", command.inputs.sizes, "NAME=SIZE", "Set one of the model's named sizes, such as batch=8");
  app.add_option("--seed", command.inputs.seed, "The seed of generated inputs");
  add_target(app, command.target);
}

void add_run(CLI::App& app, RunCommand& command) {
  add_model(app, command);
  app.add_option("-o,--output", command.output_folder, "Write each output here as a .npy file")->type_name("FOLDER");
  add_list(app, "-e,--expect", command.expected, "[NAME=]FILE", "Check an output against a .npy or .pb file");
  app.add_option("--tolerance", command.tolerance, "The largest relative L2 error that --expect accepts")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  add_repetition(app, command.repetition);
  app.add_flag("-p,--profile", command.profile, "Print each step's time, and write a trace for Perfetto");
  app.add_option("--trace", command.trace, "Where the trace goes; implies --profile")
      ->type_name("FILE")
      ->capture_default_str()
      ->each([&command](const std::string&) { command.profile = true; });
}

void add_bench(CLI::App& app, BenchCommand& command) {
  auto* problems =
      app.add_option("problems", command.problems,
                     "benchdnn descriptors, such as mb1ic64ih56oc64oh56kh3ph1 and 128x768:768x3072, or batch files");
  app.add_option("--replay", command.log, "Time the primitives in a log of ONEDNN_VERBOSE, beside their logged times")
      ->type_name("LOG")
      ->excludes(problems);
  app.add_option("--driver", command.driver, "The benchdnn driver that the descriptors are for")
      ->check(CLI::IsMember(std::vector<std::string>(drivers.begin(), drivers.end())));
  app.add_flag("--deconv", command.deconvolution, "The descriptors are deconvolutions");
  app.add_option("--pool", command.pooling, "What a descriptor with no oc does; avg_p counts the padding")
      ->check(CLI::IsMember({"max", "avg_np", "avg_p"}))
      ->capture_default_str();
  app.add_option("--layout", command.layout, "The order of images in memory")
      ->check(CLI::IsMember({"nhwc", "nchw"}))
      ->capture_default_str();
  app.add_option("--type", command.type, "The type of the inputs, weights and outputs")
      ->check(CLI::IsMember({"f32", "f16", "bf16"}))
      ->capture_default_str();
  app.add_option("--mb", command.batch, "Replace the descriptors' mb")->check(CLI::NonNegativeNumber);
  add_target(app, command.target);
  add_repetition(app, command.repetition);
}

int execute(int argc, char** argv) {
  CLI::App app("Runs, explains and times neural networks on code that is generated for this machine.", "kiln");
  app.set_version_flag("--version", "kiln " + std::string(version()));
  app.require_subcommand(0, 1);
  RunCommand run_command;
  ModelCommand explain_command;
  BenchCommand bench_command;
  add_run(*app.add_subcommand("run", "Run an ONNX model and time it"), run_command);
  add_model(*app.add_subcommand("explain", "Show an ONNX model's fused steps and their plans"), explain_command);
  add_bench(*app.add_subcommand("bench", "Time single operators, or replay a log of oneDNN"), bench_command);
  app.add_subcommand("info", "Show what Kiln found on this machine");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  if (app.got_subcommand("run")) return run(run_command) ? 0 : 1;
  if (app.got_subcommand("bench")) return bench(bench_command) ? 0 : 1;
  if (app.got_subcommand("explain")) {
    explain(explain_command);
  } else if (app.got_subcommand("info")) {
    for (const auto& [label, text] : system_info()) fmt::print("{:<16} {}\n", label, text);
  } else {
    fmt::print(stderr, "{}", app.help());
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace kiln::cli

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // Progress shows through a pipe, in order with errors.
  try {
    return kiln::cli::execute(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("kiln: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln: %s\n", error.what());
  }
  return 1;
}
