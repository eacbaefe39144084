#include "gpu/cuda/launch.hpp"

#include <bit>

namespace kiln::gpu::cuda {
namespace {

template <class T>
std::array<T, max_rank> listed(const Dims& dims) {
  std::array<T, max_rank> list;
  list.fill(1);
  std::ranges::copy(dims, list.begin());
  return list;
}

void encode(EncodedTensorMap& encoded, const TensorMap& map, Handle address) {
  // The unsigned type of the element's size will do, since the engine only moves bytes.
  const int type = std::countr_zero<unsigned>(map.element_bytes);
  const int swizzle = std::max(std::countr_zero<unsigned>(map.swizzle_bytes) - 4, 0);
  constexpr int not_interleaved = 0, fetches_256_bytes = 3, zeros_outside = 0;
  const auto sizes = listed<uint64_t>(map.sizes), strides = listed<uint64_t>(map.strides);
  const auto box = listed<uint32_t>(map.box), steps = listed<uint32_t>(map.steps);
  if (map.lower_corner.empty())
    return api().encode_tiles(&encoded, type, map.sizes.size(), address, sizes.data(), &strides[1], box.data(),
                              steps.data(), not_interleaved, swizzle, fetches_256_bytes, zeros_outside);
  api().encode_windows(&encoded, type, map.sizes.size(), address, sizes.data(), &strides[1],
                       listed<int>(map.lower_corner).data(), listed<int>(map.upper_corner).data(), box[0], box[1],
                       steps.data(), not_interleaved, swizzle, fetches_256_bytes, zeros_outside);
}

/// A command as the driver takes it.
class Arguments {
 public:
  explicit Arguments(const Command& command) {
    const Launch& launch = *command.launch;
    if (launch.parameters.size() > most) unsupported("a kernel has more than {} parameters", most);
    node = {launch.kernel->handle(),
            {{static_cast<unsigned>(launch.blocks), 1, 1},
             {static_cast<unsigned>(launch.threads), 1, 1},
             static_cast<unsigned>(launch.kernel->dynamic_bytes)},
            pointers_};
    for (size_t i = 0; i < launch.parameters.size(); ++i) {
      const auto& [kind, operand, value] = launch.parameters[i];
      const auto& [buffer, offset] = command.operands[operand];
      const bool is_number = kind == Parameter::Kind::int32 || kind == Parameter::Kind::int64;
      words_[i] = is_number ? value : reinterpret_cast<int64_t>(buffer) + offset + value;
      pointers_[i] = &words_[i];
      if (kind != Parameter::Kind::tensor_map) continue;
      encode(maps_[value], launch.tensor_maps[value],
             static_cast<std::byte*>(buffer) + offset + launch.tensor_maps[value].start);
      pointers_[i] = &maps_[value];
    }
  }

  KernelNode node;

 private:
  static constexpr size_t most = 480;
  int64_t words_[most];
  void* pointers_[most];
  EncodedTensorMap maps_[8];
};

}  // namespace

void launch(const Command& command, Handle stream, bool overlaps) {
  const Arguments arguments(command);
  LaunchAttribute attributes[2];
  unsigned count = 0;
  if (overlaps) attributes[count++] = {LaunchAttribute::overlaps_previous, {1}};
  if (const int cluster = command.launch->cluster; cluster > 1)
    attributes[count++] = {LaunchAttribute::cluster_size, {cluster, 1, 1}};
  const LaunchConfig config{arguments.node.grid, stream, attributes, count};
  api().launch(&config, arguments.node.function, arguments.node.parameters, nullptr);
}

Replay::Replay(Commands commands, bool overlaps) {
  Owned stream(api().destroy_stream);
  api().create_stream(&stream.handle, non_blocking_stream);
  api().begin_capture(stream.handle, relaxed_capture);
  try {
    for (const Command& command : commands) {
      launch(command, stream.handle, overlaps);
      int status = 0;
      const Handle* last = nullptr;
      size_t count = 0;
      api().capture_info(stream.handle, &status, nullptr, nullptr, &last, &count);
      nodes_.push_back({*last, {command.operands.begin(), command.operands.end()}});
    }
  } catch (...) {
    api().end_capture.unchecked(stream.handle, &graph_.handle);
    throw;
  }
  api().end_capture(stream.handle, &graph_.handle);
  api().instantiate(&instance_.handle, graph_.handle, 0);
}

void Replay::update(Commands commands) {
  for (size_t i = 0; i < commands.size(); ++i) {
    if (std::ranges::equal(commands[i].operands, nodes_[i].operands)) continue;
    const Arguments arguments(commands[i]);
    api().update_node(instance_.handle, nodes_[i].handle, &arguments.node);
    std::ranges::copy(commands[i].operands, nodes_[i].operands.begin());
  }
}

}  // namespace kiln::gpu::cuda
