#include <cmath>

#include "reference.hpp"

namespace kiln::test {
namespace {

int64_t from_start(double index, int64_t size) { return static_cast<int64_t>(index) + (index < 0 ? size : 0); }

}  // namespace

Dims broadcast(Dims a, Dims b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (int axis = 0, skipped = a.size() - b.size(); axis < b.size(); ++axis)
    if (b[axis] != 1) a[skipped + axis] = b[axis];
  return a;
}

Dims part(const Dims& dims, int first, int last) {
  return {dims.begin() + first, dims.begin() + std::min(last, dims.size())};
}

Dims join(Dims first, const Dims& second) {
  for (int64_t value : second) first.push_back(value);
  return first;
}

Array shape_of(const Array& x) { return {s64, {x.rank()}, {x.shape.begin(), x.shape.end()}}; }

Array reshape(const Array& x, Dims shape, bool zero_keeps_size) {
  int64_t known = 1;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (zero_keeps_size && shape[axis] == 0) shape[axis] = x.shape[axis];
    known *= std::abs(shape[axis]);
  }
  for (int64_t& size : shape)
    if (size == -1) size = element_count(x.shape) / known;
  Array result = x;
  result.shape = shape;
  return result;
}

Array transpose(const Array& x, Dims order) {
  for (int axis = x.rank() - 1; order.size() < x.rank(); --axis) order.push_back(axis);
  Dims shape;
  for (int64_t axis : order) shape.push_back(x.shape[axis]);
  return Array::generate(x.dtype, shape, [&](const Dims& index) {
    Dims source = index;
    for (int axis = 0; axis < x.rank(); ++axis) source[order[axis]] = index[axis];
    return x[source];
  });
}

Array expand(const Array& x, const Dims& shape) {
  return Array::generate(x.dtype, broadcast(x.shape, shape), [&](const Dims& index) { return x[index]; });
}

Array squeeze(const Array& x, const Dims& axes) {
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis)
    if (!std::ranges::count(axes, axis) && !std::ranges::count(axes, axis - x.rank())) shape.push_back(x.shape[axis]);
  return reshape(x, shape);
}

Array unsqueeze(const Array& x, const Dims& axes) {
  Dims shape = x.shape;
  for (int axis = 0, rank = x.rank() + axes.size(); axis < rank; ++axis)
    if (std::ranges::count(axes, axis) || std::ranges::count(axes, axis - rank)) shape.insert(axis, 1);
  return reshape(x, shape);
}

Array slice(const Array& x, const Dims& axes, const Dims& starts, const Dims& ends, const Dims& steps) {
  Array result = x;
  for (int i = 0; i < axes.size(); ++i) {
    const int axis = static_cast<int>(axes[i] + x.rank()) % x.rank();
    const int64_t size = x.shape[axis], step = steps.empty() ? 1 : steps[i], backward = step < 0;
    const auto limit = [&](int64_t end) { return std::clamp(end < 0 ? end + size : end, -backward, size - backward); };
    std::vector<double> kept;
    for (int64_t at = limit(starts[i]); backward ? at > limit(ends[i]) : at < limit(ends[i]); at += step)
      kept.push_back(static_cast<double>(at));
    result = gather(result, Array(s64, {std::ssize(kept)}, kept), axis);
  }
  return result;
}

Array concat(const Arrays& parts, int axis) {
  Dims shape = parts[0].shape;
  axis = (axis + shape.size()) % shape.size();
  for (size_t i = 1; i < parts.size(); ++i) shape[axis] += parts[i].shape[axis];
  return Array::generate(parts[0].dtype, shape, [&](Dims index) {
    auto source = parts.begin();
    while (index[axis] >= source->shape[axis]) index[axis] -= source++->shape[axis];
    return (*source)[index];
  });
}

Array pad(const Array& x, const Dims& before, const Dims& after, PadMode mode, const Array& fill) {
  Dims shape = x.shape;
  for (int axis = 0; axis < x.rank(); ++axis) shape[axis] += before[axis] + after[axis];
  return Array::generate(x.dtype, shape, [&](Dims index) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t last = x.shape[axis] - 1;
      int64_t& at = index[axis] -= before[axis];
      while (at < 0 || at > last) {
        if (mode == PadMode::constant) return fill.values[0];
        if (mode == PadMode::edge || last == 0)
          at = std::clamp<int64_t>(at, 0, last);
        else if (mode == PadMode::reflect)
          at = at < 0 ? -at : 2 * last - at;
        else
          at += at < 0 ? last + 1 : -last - 1;
      }
    }
    return x[index];
  });
}

Array arange(const Array& start, const Array& limit, const Array& step) {
  const double count = std::max(0.0, std::ceil((limit.values[0] - start.values[0]) / step.values[0]));
  return Array::generate(limit.dtype, {std::llround(count)}, [&](const Dims& index) {
    return start.values[0] + static_cast<double>(index[0]) * step.values[0];
  });
}

Array gather(const Array& x, const Array& indices, int axis) {
  axis = (axis + x.rank()) % x.rank();
  const Dims shape = join(join(part(x.shape, 0, axis), indices.shape), part(x.shape, axis + 1));
  return Array::generate(x.dtype, shape, [&](const Dims& index) {
    const int64_t at = from_start(indices[part(index, axis, axis + indices.rank())], x.shape[axis]);
    return x[join(join(part(index, 0, axis), {at}), part(index, axis + indices.rank()))];
  });
}

Array gather_elements(const Array& x, const Array& indices, int axis) {
  axis = (axis + x.rank()) % x.rank();
  return Array::generate(x.dtype, indices.shape, [&](Dims index) {
    index[axis] = from_start(indices[index], x.shape[axis]);
    return x[index];
  });
}

Array gather_nd(const Array& x, const Array& indices, int batch_axes) {
  const int outer = indices.rank() - 1, depth = static_cast<int>(indices.shape.back());
  return Array::generate(
      x.dtype, join(part(indices.shape, 0, outer), part(x.shape, batch_axes + depth)), [&](const Dims& index) {
        Dims source = part(index, 0, batch_axes);
        for (int i = 0; i < depth; ++i)
          source.push_back(from_start(indices[join(part(index, 0, outer), {i})], x.shape[batch_axes + i]));
        return x[join(source, part(index, outer))];
      });
}

}  // namespace kiln::test
