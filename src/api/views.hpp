// What a run needs to know about the caller's tensors.
#pragma once

#include <kiln/program.hpp>

#include "ops/schedule.hpp"

namespace kiln {

/// `role` is "input" or "output". A layout is checked when it is planned, and the addresses on every run.
void check_view(std::string_view role, const Port& port, const View& view, Device device);
void check_addresses(std::string_view role, const std::vector<Port>& ports, Views views);

/// Whether a large tensor starts on a cache line. Small ones all say no, so that moving one doesn't cost a plan.
bool starts_a_line(const View& view);

/// How outputs overlap inputs, ordered by how much care that needs.
enum class Aliasing : uint8_t { none, same_elements, any };
Aliasing aliasing_of(Views inputs, Views outputs);

/// Whether the schedule is one map that reads inputs of the output's shape only where it writes.
bool is_safe_in_place(const ops::Schedule& schedule, Views inputs, Views outputs);

}  // namespace kiln
