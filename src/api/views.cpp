#include "api/views.hpp"

#include <bit>

#include "base/errors.hpp"
#include "base/memory.hpp"

namespace kiln {
namespace {

bool is_in_buffer(const View& view) { return view.device.kind == Device::Kind::opencl; }
intptr_t address_of(const View& view) {
  return is_in_buffer(view) ? view.offset : reinterpret_cast<intptr_t>(view.data);
}

/// The addresses that a tensor's elements lie between.
struct Extent {
  const void* buffer;
  intptr_t first, end;

  explicit Extent(const View& view)
      : buffer(is_in_buffer(view) ? view.data : nullptr), first(address_of(view)), end(first + size_of(view.dtype)) {
    for (int axis = 0; axis < view.shape.size(); ++axis) {
      if (view.shape[axis] <= 0) {
        end = first;
        return;
      }
      (view.strides[axis] < 0 ? first : end) += view.strides[axis] * (view.shape[axis] - 1) * size_of(view.dtype);
    }
  }
  bool overlaps(const Extent& other) const {
    return buffer == other.buffer && std::max(first, other.first) < std::min(end, other.end);
  }
};

}  // namespace

View dense_layout(const View& view, Device device) {
  require(view.strides.size() == view.shape.size(), "a view of shape {} has {} strides", view.shape,
          view.strides.size());
  return {nullptr, view.dtype, view.shape, dense_strides(view.shape, memory_order(view.shape, view.strides)), device};
}

bool starts_a_line(const View& view) {
  const Extent extent(view);
  return extent.end - extent.first > (1 << 20) && reinterpret_cast<uintptr_t>(view.data) % cache_line == 0;
}

int alignment_of(const View& view) {
  // A run refuses less than an element's, but plans first.
  return std::max(1 << std::countr_zero(static_cast<uintptr_t>(address_of(view)) | 16), size_of(view.dtype));
}

void check_inside(const View& view, int64_t buffer_bytes) {
  const Extent extent(view);
  require(extent.first >= 0 && extent.end <= buffer_bytes, "it reaches from byte {} to {} of a buffer of {} bytes",
          extent.first, extent.end, buffer_bytes);
}

bool overlaps_any(const View& view, Views others) {
  return std::ranges::any_of(others, [&](const View& other) { return Extent(view).overlaps(Extent(other)); });
}

Aliasing aliasing_of(Views inputs, Views outputs, Key& key) {
  // A training step has hundreds of each, too many to try every pair.
  struct Entry {
    Extent extent;
    int64_t port;
    intptr_t reach;  ///< The furthest end so far.
  };
  thread_local std::vector<Entry> storage;
  std::vector<Entry>& sorted = storage;
  sorted.clear();
  for (const View& input : inputs) sorted.push_back({Extent(input), std::ssize(sorted), 0});
  const auto first = [](const Entry& entry) { return entry.extent.first; };
  std::ranges::sort(sorted, {}, first);
  intptr_t reach = INTPTR_MIN;
  for (Entry& entry : sorted) entry.reach = reach = std::max(reach, entry.extent.end);

  Aliasing worst = Aliasing::none;
  for (const View& output : outputs) {
    const Extent written(output);
    for (auto entry = std::ranges::lower_bound(sorted, written.end, {}, first);
         entry != sorted.begin() && (--entry)->reach > written.first;) {
      if (!written.overlaps(entry->extent)) continue;
      const View& input = inputs[entry->port];
      const bool same = input.data == output.data && input.offset == output.offset && input.dtype == output.dtype &&
                        input.shape == output.shape && input.strides == output.strides;
      worst = std::max(worst, same ? Aliasing::same_elements : Aliasing::any);
      key << static_cast<int64_t>(&output - outputs.data()) << entry->port;
    }
  }
  return worst;
}

bool is_safe_in_place(const graph::Plan& plan, std::span<const ops::Buffer> buffers, Views inputs, Views outputs) {
  using Kind = ops::Buffer::Kind;
  const auto is_in = [&](const ops::Access& access, Kind kind, const View& memory) {
    if (access.buffer < 0 || access.buffer >= std::ssize(buffers) || buffers[access.buffer].kind != kind) return false;
    return Extent((kind == Kind::input ? inputs : outputs)[buffers[access.buffer].port]).overlaps(Extent(memory));
  };
  for (const View& memory : outputs) {
    bool is_written = false, is_safe = true;
    for (size_t index = 0; index < plan.steps().size(); ++index) {
      const ops::Step& step = plan.steps()[index];
      const auto output =
          std::ranges::find_if(step.outputs, [&](auto& access) { return is_in(access, Kind::output, memory); });
      const bool writes = output != step.outputs.end();
      const auto strides = [&](const ops::Access& access) {
        return broadcast_strides(step.extents, access.strides, step.extents);
      };
      // Results for each row come with the pass that writes the elements, or before it.
      const auto is_per_row = [&](const ops::Access& other) {
        return &other == &*output || (step.reduced() && strides(other) == replaced(strides(other), step.reduced(), 0));
      };
      for (const ops::Source& source : step.sources)
        is_safe &= !is_in(source, Kind::input, memory) || !(is_written || writes);
      for (const ops::Access& input : step.inputs) {
        if (!is_in(input, Kind::input, memory) || !(is_written || writes)) continue;
        is_safe &= !is_written && (plan.routine(index).works_in_place || step.as<ops::Loops>()) &&
                   !step.formula.has(expr::Op::load_at) && input.offset == output->offset &&
                   strides(input) == strides(*output) && std::ranges::all_of(step.outputs, is_per_row);
      }
      is_written |= writes;
    }
    if (!is_safe) return false;
  }
  return true;
}

void check_view(std::string_view role, const Port& port, const View& view, Device device) {
  require(view.device == device, "{} '{}' is on {}, expected {}", role, port.name, view.device.name(), device.name());
  require(view.dtype == port.dtype && std::ranges::equal(view.shape, port.shape, may_equal),
          "{} '{}' is {} {}, expected {} {}", role, port.name, view.dtype, view.shape, port.dtype, port.shape);
  require(view.strides.size() == view.shape.size(), "{} '{}' has {} strides for the shape {}", role, port.name,
          view.strides.size(), view.shape);
  element_count(view.shape);
}

void check_allocated(const View& made, const View& layout) {
  require(made.dtype == layout.dtype && made.shape == layout.shape && made.strides == layout.strides &&
              made.device == layout.device && address_of(made) % cache_line == 0,
          "the allocator's tensor is not {} {} with strides {} on {}, starting on {} bytes", layout.dtype, layout.shape,
          layout.strides, layout.device.name(), cache_line);
}

void check_addresses(std::string_view role, const std::vector<Port>& ports, Views views) {
  for (size_t i = 0; i < views.size(); ++i) {
    const View& view = views[i];
    const bool is_misplaced = view.offset != 0 && !is_in_buffer(view);
    if (view.data && !is_misplaced && (address_of(view) & (size_of(view.dtype) - 1)) == 0) [[likely]]
      continue;
    require(element_count(view.shape) == 0, "{} '{}' has {}", role, ports[i].name,
            !view.data     ? "no data"
            : is_misplaced ? "an offset, which is only for OpenCL"
                           : "data that is not aligned to its element size");
  }
}

}  // namespace kiln
