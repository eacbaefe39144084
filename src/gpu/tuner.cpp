#include "gpu/tuner.hpp"

#include <cstdio>
#include <random>
#include <sstream>

#include "base/disk_cache.hpp"
#include "base/errors.hpp"
#include "base/settings.hpp"

namespace kiln::gpu {
namespace {

/// How many of the cost model's favourites are timed.
constexpr size_t most_timed = 32;

std::shared_ptr<Routine> written(const Candidate& candidate) {
  auto routine = std::make_shared<Routine>();
  routine->strategy = candidate.strategy;
  candidate.write(*routine);
  routine->tasks = routine->launches[0].blocks;
  return routine;
}

bool has_words(const std::string& strategy, const std::string& wanted) {
  std::istringstream words(wanted);
  for (std::string word; words >> word;)
    if ((" " + strategy + " ").find(" " + word + " ") == std::string::npos) return false;
  return true;
}

/// The cost model's choice, with its source and its sizes, says all that there is to say of a problem.
std::string key_of(const Driver& driver, const Routine& favourite) {
  std::string key = "strategy for " + driver.capabilities.identity;
  for (const Launch& launch : favourite.launches) {
    key += text("\n{:x} {}", stable_hash(launch.kernel->source), launch.blocks);
    for (const Parameter& parameter : launch.parameters) key += text(" {}", parameter.value);
    for (const TensorMap& map : launch.tensor_maps) key += text(" {} {}", map.sizes, map.strides);
  }
  return key;
}

/// Stand-ins for a step's operands. Floats are random, since zeros use less power and so run faster.
class Stage {
 public:
  Stage(const Driver& driver, const ops::Step& step, int64_t scratch_bytes) : driver_(driver) {
    for (const ops::Source& source : step.sources) add(source, source.shape);
    for (const ops::Access& input : step.inputs) add(input, step.extents);
    for (size_t i = 0; i < step.outputs.size(); ++i) add(step.outputs[i], step.output_shape(i));
    addresses_.push_back({memory_.emplace_back(driver.allocate(scratch_bytes)).get()});
    addresses_.emplace_back();
  }

  double time(const Routine& routine) const {
    std::vector<Command> commands;
    const auto once_more = [&] {
      for (const Launch& launch : routine.launches) commands.push_back({&launch, addresses_});
    };
    once_more();
    const auto repeats = static_cast<int>(std::clamp(2e-3 / driver_.time(commands), 1.0, 20.0));
    for (int i = 1; i < repeats; ++i) once_more();
    return std::min(driver_.time(commands), driver_.time(commands)) / repeats;
  }

 private:
  void add(const ops::Access& access, const Dims& shape) {
    if (access.buffer == ops::Access::no_buffer) return addresses_.push_back({nullptr, access.offset});
    const Range reach = reach_of(shape, access.strides);
    const int64_t before = round_up(-reach.first * size_of(access.dtype), 256),
                  bytes = before + reach.end * size_of(access.dtype);
    addresses_.push_back({memory_.emplace_back(driver_.allocate(bytes)).get(), before});
    std::vector<uint16_t> words(std::min<int64_t>(ceil_div(bytes, 2), 1 << 21));
    std::minstd_rand random(addresses_.size());
    // Such words make moderate numbers in every float type.
    if (is_float(access.dtype)) std::ranges::generate(words, [&] { return 0x3c00 | (random() & 0x83ff); });
    for (int64_t done = 0; done < bytes; done += 2 * std::ssize(words))
      driver_.write({addresses_.back().buffer, done}, words.data(), std::min(2 * std::ssize(words), bytes - done),
                    driver_.side_queue());
  }

  const Driver& driver_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<Address> addresses_;
};

std::shared_ptr<Routine> quickest(const Driver& driver, const ops::Step& step, std::span<const Candidate> candidates) {
  std::vector<std::shared_ptr<Routine>> routines;
  std::vector<const Routine*> all;
  int64_t scratch_bytes = 0;
  for (const Candidate& candidate : candidates) {
    all.push_back(routines.emplace_back(written(candidate)).get());
    scratch_bytes = std::max(scratch_bytes, all.back()->scratch_bytes);
  }
  load_kernels(all);
  const Stage stage(driver, step, scratch_bytes);
  std::vector<double> seconds;
  for (size_t i = 0; i < all.size(); ++i) {
    seconds.push_back(stage.time(*all[i]));
    if (settings().verbose)
      std::fputs(text("kiln: tried {:9.2f} us  {}  cost {:.3f}  [{}]\n", seconds[i] * 1e6, step.extents,
                      candidates[i].cost / candidates[0].cost, candidates[i].strategy)
                     .c_str(),
                 stderr);
  }
  seconds[0] *= 0.99;  // Noise alone should not displace the model's choice.
  return routines[std::ranges::min_element(seconds) - seconds.begin()];
}

}  // namespace

std::shared_ptr<Routine> choose(const Driver& driver, const ops::Step& step, Candidates candidates,
                                const CompileOptions& options) {
  if (candidates.empty())
    unsupported("'{}' has too few threads or too little local memory for a step", driver.device.name());
  const auto is_unwanted = [&](const Candidate& candidate) { return !has_words(candidate.strategy, options.strategy); };
  const bool is_forced = !options.strategy.empty() && !std::ranges::all_of(candidates, is_unwanted);
  if (is_forced) std::erase_if(candidates, is_unwanted);
  std::shared_ptr<Routine> favourite = written(cheapest(candidates));
  // Made-up indices could lead anywhere.
  if (candidates.size() == 1 || step.formula.has(expr::Op::load_at) || (is_forced && !options.tune)) return favourite;

  const std::string key = key_of(driver, *favourite);
  if (options.tune) {
    std::ranges::stable_sort(candidates, {}, &Candidate::cost);
    favourite = quickest(driver, step, std::span(candidates).first(std::min(candidates.size(), most_timed)));
    if (!is_forced) disk_cache().put(key, favourite->strategy);
    return favourite;
  }
  const auto remembered = std::ranges::find(candidates, disk_cache().get(key).value_or(""), &Candidate::strategy);
  return remembered == candidates.end() ? favourite : written(*remembered);
}

}  // namespace kiln::gpu
