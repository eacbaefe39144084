// Keys' cubic kernel with the coefficient a, on numbers or on values.
#pragma once

namespace kiln::ops {

/// The weight at a distance from 0 to 1.
template <class T>
T cubic_near(const T& distance, double a) {
  return (distance * (a + 2) - (a + 3)) * distance * distance + 1;
}

/// The weight at a distance from 1 to 2.
template <class T>
T cubic_far(const T& distance, double a) {
  return (distance - 1) * (distance - 2) * (distance - 2) * a;
}

}  // namespace kiln::ops
