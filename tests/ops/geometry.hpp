// Random windows, for convolutions and pools.
#pragma once

#include "check.hpp"

namespace kiln::test {

/// A window that fits the image.
struct Geometry {
  Dims sizes, kernel;
  Window window;
};

inline Geometry random_geometry(Random& random, bool is_pool = false) {
  const int rank = random.pick({1, 2, 2, 2, 3});
  Geometry g;
  if (random.one_in(6)) g.window.padding = random.pick({Window::Padding::same_upper, Window::Padding::same_lower});
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t taps = random.size(rank == 3 ? 3 : 7), dilation = random.pick({1, 1, 1, 2, 3});
    const int64_t extent = (taps - 1) * dilation + 1, most = is_pool ? taps / 2 : extent;
    const int64_t before = random.between(0, most), after = random.one_in(2) ? before : random.between(0, most);
    g.kernel.push_back(taps);
    g.window.dilations.push_back(dilation);
    g.window.strides.push_back(random.pick({1, 1, 2, 3}));
    if (g.window.padding == Window::Padding::given)
      g.window.pad_before.push_back(before), g.window.pad_after.push_back(after);
    g.sizes.push_back(std::max<int64_t>(is_pool ? extent : extent - before - after, 1) - 1 +
                      random.size(rank == 1   ? 60
                                  : rank == 2 ? 14
                                              : 4));
  }
  note("kernel", g.kernel), note("strides", g.window.strides), note("dilations", g.window.dilations);
  note("before", g.window.pad_before), note("after", g.window.pad_after),
      note("padding", {static_cast<int>(g.window.padding)});
  return g;
}

/// The counts are for one group.
struct Channels {
  int64_t groups, inputs, outputs;
};

inline Channels random_channels(Random& random) {
  const Channels channels = random.pick<Channels>({{1, random.size(20), random.size(36)},
                                                   {1, random.size(4), random.size(36)},
                                                   {random.size(36), 1, 1},
                                                   {random.size(12), 1, random.size(3)},
                                                   {random.size(6), random.size(5), random.size(9)},
                                                   {random.size(6), 4, 4}});
  note("groups", {channels.groups});
  return channels;
}

}  // namespace kiln::test
