// How Hopper's copy engine reaches both sides of a contraction. A slice is one panel's depth.
#pragma once

#include "gpu/kernels/contraction_problem.hpp"
#include "gpu/tensor_cores/hopper.hpp"

namespace kiln::gpu {

class Sides {
 public:
  Sides(const Contraction& problem, const TensorTypes& types);

  bool are_reachable() const { return (a_ || windows_) && b_; }
  /// The panels of so many lines of a slice: one, or of a turned side, one for each 64 lines.
  std::vector<Box> a(Writer& writer, int lines, const Code& which, const Code& line, const Code& slice) const;
  std::vector<Box> b(Writer& writer, int lines, const Code& which, const Code& line, const Code& slice) const;

  bool is_a_turned, is_b_turned;  ///< Whether it lies along its lines.
  int64_t slices;

 private:
  void reach_matrices(const TensorTypes& types);
  void reach_images();
  /// A convolution's slice is of one tap. Gives that, and the slice's first depth in it.
  std::pair<Code, Code> place_of(Writer& writer, const Code& slice) const;
  Box windows(Writer& writer, int count, const Code& position, const Code& tap, const Code& channel) const;

  const Contraction& problem_;
  const int slice_depth_;
  std::optional<Tiles> a_, b_;
  std::optional<TensorMap> windows_;  ///< In A's place.
  int64_t slices_a_tap_ = 0;
};

}  // namespace kiln::gpu
