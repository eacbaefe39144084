#include "graph/bands.hpp"

#include <map>

namespace kiln::graph {
namespace {

using ops::Access;
using ops::Step;

constexpr int line_axis = 2;
constexpr size_t most_steps_with_halos = 6;
constexpr int64_t most_bands = 256, least_lines_for_each_halo_line = 12;

int64_t output_bytes(const Step& step) { return distinct_bytes(step.outputs[0], step.extents); }

Range hull(Range a, Range b) {
  return a.size() <= 0 ? b : b.size() <= 0 ? a : Range{std::min(a.first, b.first), std::max(a.end, b.end)};
}

/// The lines of its source that some lines of a step's output read.
Range lines_read(const Step& step, Range lines) {
  const ops::Geometry& geometry = *step.geometry();
  const auto inside = [&](int64_t line) { return std::clamp<int64_t>(line, 0, step.sources[0].shape[line_axis]); };
  return {inside(geometry.source_index(0, lines.first, 0)),
          inside(geometry.source_index(0, lines.end - 1, geometry.kernel[0] - 1) + 1)};
}

class Bander {
 public:
  Bander(ops::Schedule& schedule, int64_t cache_bytes)
      : schedule_(schedule),
        steps_(std::exchange(schedule.steps, {})),
        large_(cache_bytes / 3),
        band_bytes_(cache_bytes / 8),
        last_reader_(schedule.buffers.size()) {
    for (size_t index = 0; index < steps_.size(); ++index)
      steps_[index].for_each_read([&](const Access& access) {
        if (access.buffer != Access::no_buffer) last_reader_[access.buffer] = index;
      });
    schedule.steps.reserve(steps_.size());
  }

  void run() {
    for (size_t first = 0; first < steps_.size(); first = end_) {
      find_chain(first);
      if (!add_in_bands()) std::move(&steps_[first_], steps_.data() + end_, std::back_inserter(schedule_.steps));
    }
  }

 private:
  bool can_be_banded(const Step& step) const {
    const ops::Geometry* geometry = step.geometry();
    if (!geometry || (step.sources.size() > 1 && !step.sources[1].packed)) return false;
    // Every line has to read something, so that no band has an empty source.
    return lines_read(step, {0, 1}).size() > 0 &&
           lines_read(step, {step.extents[line_axis] - 1, step.extents[line_axis]}).size() > 0;
  }

  /// Whether the step reads the chain's results only as they were written.
  bool continues_chain(const Step& step) const {
    const auto is_plain = [&](const Access& access, const Dims& shape) {
      const auto writer = writers_.find(access.buffer);
      if (writer == writers_.end()) return true;
      const Access& written = writer->second->outputs[0];
      return shape == writer->second->extents && access.offset == written.offset &&
             broadcast_strides(shape, access.strides, shape) == broadcast_strides(shape, written.strides, shape);
    };
    return can_be_banded(step) && writers_.contains(step.sources[0].buffer) &&
           !writers_.contains(step.outputs[0].buffer) && is_plain(step.sources[0], step.sources[0].shape) &&
           std::ranges::all_of(step.inputs, [&](const Access& input) { return is_plain(input, step.extents); });
  }

  void find_chain(size_t first) {
    first_ = first;
    end_ = first + 1;
    writers_.clear();
    largest_ = 0;
    if (!can_be_banded(steps_[first])) return;
    for (size_t worthwhile_end = end_, next = first;; ++next) {
      const Step& step = steps_[next];
      writers_[step.outputs[0].buffer] = &step;
      // A narrow result may lie between two wide ones, but a chain doesn't end with it.
      if (next + 1 == steps_.size() || next > worthwhile_end || !continues_chain(steps_[next + 1])) break;
      if (output_bytes(step) <= large_) continue;
      const int64_t largest = std::max(largest_, output_bytes(step));
      if (largest / step.extents[0] > large_ && next + 1 - first >= most_steps_with_halos) break;
      largest_ = largest;
      end_ = worthwhile_end = next + 2;
    }
  }

  bool is_internal(const Step& step) const {
    const ops::Buffer& buffer = schedule_.buffers[step.outputs[0].buffer];
    return buffer.kind == ops::Buffer::Kind::temporary && !buffer.is_kept &&
           last_reader_[step.outputs[0].buffer] < end_ && buffer.bytes == output_bytes(step);
  }

  /// The lines that each step computes for one band.
  std::vector<Range> lines_of_band(int64_t bands, int64_t band) const {
    std::map<int, Range> needed;
    std::vector<Range> lines(end_ - first_);
    for (size_t index = end_; index-- > first_;) {
      const Step& step = steps_[index];
      const Range share = part_of(step.extents[line_axis], bands, band);
      const Range own = lines[index - first_] =
          hull(needed[step.outputs[0].buffer], is_internal(step) && bands > 1 ? Range{} : share);
      needed[step.sources[0].buffer] = hull(needed[step.sources[0].buffer], lines_read(step, own));
      for (const Access& input : step.inputs) needed[input.buffer] = hull(needed[input.buffer], own);
    }
    return lines;
  }

  /// As many as fit the cache, or fewer if their halos would cost too much.
  int64_t bands_for_each_image(int64_t image_bytes) const {
    int64_t bands = image_bytes > large_ ? std::min(ceil_div(image_bytes, band_bytes_), most_bands) : 1;
    for (size_t index = first_; index < end_; ++index) bands = std::min(bands, steps_[index].extents[line_axis]);
    const int64_t height = steps_[first_].extents[line_axis];
    const auto halo = [&] { return lines_of_band(bands, bands / 2)[0].size() - height / bands; };
    while (bands > 1 && halo() * least_lines_for_each_halo_line > height / bands) bands = bands * 3 / 4;
    return bands;
  }

  bool add_in_bands() {
    if (end_ == first_ + 1) return false;
    const int64_t images = steps_[first_].extents[0], bands = bands_for_each_image(largest_ / images);
    const int64_t groups = std::min({images, ceil_div(largest_, band_bytes_), most_bands});
    if (groups * bands == 1 || groups * bands > 4 * most_bands) return false;
    for (int64_t group = 0; group < groups; ++group)
      for (int64_t band = 0; band < bands; ++band) add_band(part_of(images, groups, group), lines_of_band(bands, band));
    return true;
  }

  void add_band(Range images, const std::vector<Range>& lines) {
    std::map<int, Access> local;  // Each stands for the whole image, of which only the band's lines exist.
    const auto narrow = [&](Access& access, Range own) {
      if (local.contains(access.buffer))
        access = local[access.buffer];
      else
        ops::slice_access(access, 0, images.first);
      ops::slice_access(access, line_axis, own.first);
    };
    for (size_t index = first_; index < end_; ++index) {
      Step step = steps_[index];
      const Range own = lines[index - first_], read = lines_read(step, own);
      ops::Source& source = step.sources[0];
      step.extents[0] = source.shape[0] = images.size();
      step.extents[line_axis] = own.size();
      source.shape[line_axis] = read.size();
      step.geometry()->pad_before[0] = read.first - step.geometry()->source_index(0, own.first, 0);
      Access& output = step.outputs[0];
      if (is_internal(steps_[index])) {
        Access& place = local[output.buffer] =
            schedule_.temporary(output.dtype, step.extents, memory_order(steps_[index].extents, output.strides));
        ops::slice_access(place, line_axis, -own.first);
      }
      narrow(source, read);
      for (Access& input : step.inputs) narrow(input, own);
      narrow(output, own);
      schedule_.add(std::move(step));
    }
  }

  ops::Schedule& schedule_;
  std::vector<Step> steps_;
  const int64_t large_, band_bytes_;
  std::vector<size_t> last_reader_;

  // The chain at hand.
  size_t first_ = 0, end_ = 0;
  std::map<int, const Step*> writers_;
  int64_t largest_ = 0;
};

}  // namespace

void split_into_bands(ops::Schedule& schedule, int64_t cache_bytes) { Bander(schedule, cache_bytes).run(); }

}  // namespace kiln::graph
