// Reads images at places that a tensor gives.
#pragma once

#include <kiln/ops.hpp>

namespace kiln {

struct GridSampling {
  /// What lies outside the image.
  enum class Border { zeros, edge, reflect };
  /// The grid's -1 and 1 are the image's edges or its corner pixels' centres; or the grid counts pixels from 0.
  enum class Units { edges, centres, pixels };

  Resampling::Mode mode = Resampling::Mode::linear;
  Border border = Border::zeros;
  Units units = Units::edges;
};
/// As PyTorch's grid_sample: x is [N, C, spatial...] and the grid is [N, places..., coordinates], with the last axis's
/// coordinate first. The result is [N, C, places...].
KILN_API Value grid_sample(const Value& x, const Value& grid, const GridSampling& sampling = {});

}  // namespace kiln
