#include "cpu/kernels/image_stage.hpp"

#include <cstring>

namespace kiln::cpu {

ImageStage::ImageStage(const ops::Source& source, const Dims& steps, const Dims& extents, int64_t pitch, DType type)
    : dtype(pitch ? type : source.dtype),
      strides(pitch ? subrange(row_major_strides(joined(extents, {pitch})), 0, extents.size())
                    : without(source.strides, 2U)),
      bytes(pitch ? element_count(extents) * pitch * size_of(type) : 0),
      source_(source),

      steps_(steps),
      step_bytes_(in_bytes(joined(without(source.strides, 2U), {source.strides[1]}), source.dtype)) {
  for (int axis = 0; axis < steps.size(); ++axis) step_bytes_[axis] *= steps[axis];
}

ImageStage::Box ImageStage::locate(Pointer data, int64_t channels, const Dims& start, const Dims& extents) const {
  Box box{data, channels, extents, extents, extents};
  for (int axis = 0; axis < start.size(); ++axis) {
    const auto below = [&](int64_t index) {
      return std::clamp<int64_t>(ceil_div(index - start[axis], steps_[axis]), 0, extents[axis]);
    };
    const int own = axis == 0 ? 0 : axis + 1;
    box.first[axis] = below(0), box.inside[axis] = below(source_.shape[own]) - box.first[axis];
    box.origin += start[axis] * source_.strides[own] * size_of(source_.dtype);
  }
  return box;
}

Pointer ImageStage::stage(const Box& box, const Box* last, Pointer place) const {
  if (bytes == 0) return box.origin;
  const bool has_zeros = last && last->extents == box.extents && last->first == box.first && last->inside == box.inside;
  if (box.inside != box.extents && !has_zeros) std::memset(reinterpret_cast<void*>(place), 0, bytes);
  if (element_count(box.inside) == 0) return place;
  const auto routine = copiers_.get(box.inside, {box.channels}, [&] {
    Dims from = step_bytes_;
    for (int64_t& step : from) step /= size_of(source_.dtype);
    return copier(joined(box.inside, {box.channels}), in_memory(source_.dtype, from),
                  in_memory(dtype, joined(strides, {1})));
  });
  (*routine)->run_all(std::array{first_inside(box), place + offset_of(box.first, strides) * size_of(dtype)}.data(), 0);
  return place;
}

void ImageStage::add_columns(const Box& box, Columns& columns) const {
  constexpr int64_t width = fetched_lines * cache_line;
  Dims extents = joined(box.inside, {box.channels});
  if (element_count(extents) == 0) return;
  const Dims order = memory_order(extents, step_bytes_), steps = permuted(step_bytes_, order);
  extents = permuted(extents, order);
  // The innermost axes make a run with no large gap, and the next ones rows at even steps.
  int64_t run = size_of(source_.dtype), rows = 1, step = 0;
  int axis = extents.size() - 1;
  for (; axis >= 0 && (extents[axis] == 1 || (steps[axis] >= 0 && steps[axis] <= run + cache_line)); --axis)
    run += (std::exchange(extents[axis], 1) - 1) * steps[axis];
  for (; axis >= 0 && (rows == 1 || steps[axis] == rows * step); --axis) {
    if (rows == 1) step = steps[axis];
    rows *= std::exchange(extents[axis], 1);
  }
  if (rows == 1) rows = ceil_div(std::exchange(run, width), width), step = width;
  Dims index = Dims::filled(extents.size(), 0);
  do
    for (int64_t at = 0; at < run && columns.count < columns.list.size(); at += width)
      columns.list[columns.count++] = {first_inside(box) + offset_of(index, steps) + at, rows, step};
  while (next_index(index, extents));
}

}  // namespace kiln::cpu
