#pragma once

#include <kiln/onnx.hpp>

#include "proto.hpp"

namespace kiln::onnx {

/// How much of an input a program is specialized on, beyond what the model declares. Each level includes the last.
enum class Pin : uint8_t { none, rank, shape, elements };
using Pins = std::vector<Pin>;

/// The most elements in an input whose elements are pinned.
inline constexpr int64_t max_pinned_elements = 64;

/// Builds the graph of a checked model, or says which inputs have to be pinned further for that. Only the pinned
/// entries of `actual` are read.
std::variant<Graph, Pins> import_model(const ModelProto& model, const std::vector<ModelPort>& ports, const Pins& pins,
                                       Views actual);

}  // namespace kiln::onnx
