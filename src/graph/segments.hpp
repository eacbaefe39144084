// A size that depends on data ends a segment, and planning resumes after it.
#pragma once

#include "ops/network.hpp"

namespace kiln::graph {

/// A part of a network that can be planned at once, or else one ops::Interruption.
struct Segment {
  std::shared_ptr<ops::Network> network;
  int interruption = -1;
  std::vector<int> reads, writes;  ///< The nodes of the whole that are its inputs and outputs. -1 is an unread part.
};

bool needs_segments(const ops::Network& network);
/// The segments in the order in which they run. The last is a network that gives all the outputs.
std::vector<Segment> cut_into_segments(const ops::Network& network);

}  // namespace kiln::graph
