// What a run needs to know about the caller's tensors.
#pragma once

#include <kiln/program.hpp>

#include "base/cache.hpp"
#include "graph/plan.hpp"

namespace kiln {

constexpr bool is_host(Device device) { return device.kind == Device::Kind::cpu; }

/// `role` is "input" or "output". A layout is checked when it is planned, and the addresses on every run.
void check_view(std::string_view role, const Port& port, const View& view, Device device);
void check_addresses(std::string_view role, const std::vector<Port>& ports, Views views);

/// Throws unless the caller's allocator made what was asked for.
void check_allocated(const View& made, const View& layout);

/// A layout of the view's type and shape, without gaps, whose axes lie in memory in the same order.
View dense_layout(const View& view, Device device);

/// Whether a large tensor starts on a cache line. Small ones all say no, so that moving one doesn't cost a plan.
bool starts_a_line(const View& view);

/// The power of two, up to 16, that the address of a tensor on a GPU is a multiple of.
int alignment_of(const View& view);
/// Throws unless a tensor's elements lie in a buffer of this size.
void check_inside(const View& view, int64_t buffer_bytes);

/// How outputs overlap inputs, ordered by how much care that needs.
enum class Aliasing : uint8_t { none, same_elements, any };
/// Adds to the key which ones overlap.
Aliasing aliasing_of(Views inputs, Views outputs, Key& key);
bool overlaps_any(const View& view, Views others);

/// Whether each element of an input that is also an output is read for the last time before it is written.
bool is_safe_in_place(const graph::Plan& plan, std::span<const ops::Buffer> buffers, Views inputs, Views outputs);

}  // namespace kiln
