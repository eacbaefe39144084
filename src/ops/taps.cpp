#include "ops/taps.hpp"

#include "expr/scalar.hpp"

namespace kiln::ops {
namespace {

using expr::Expr;

Dims counts_of(std::span<const Links> links) {
  Dims counts;
  for (const Links& along : links) counts.push_back(along.longest());
  return counts;
}

Dims linked_shape(Dims shape, std::span<const Links> links) {
  for (const Links& along : links) shape[along.axis] = std::ssize(along.lists);
  return shape;
}

/// Along a linked axis each lane is a load of its own, which costs more than a change of layout.
Dims lane_order(const Source& like, std::span<const Links> links) {
  constexpr int64_t least_lanes = 16;
  const auto is_linked = [&](int64_t axis) { return std::ranges::count(links, axis, &Links::axis) > 0; };
  Dims order = memory_order(like.shape, like.strides);
  for (int place = order.size() - 1; place >= 0 && is_linked(order.back()); --place)
    if (!is_linked(order[place]) && like.shape[order[place]] >= least_lanes)
      std::rotate(order.begin() + place, order.begin() + place + 1, order.end());
  return order;
}

}  // namespace

int64_t Links::longest() const {
  size_t most = 1;
  for (const auto& list : lists) most = std::max(most, list.size());
  return static_cast<int64_t>(most);
}

Taps::Taps(Schedule& schedule, const Source& like, std::span<const Links> links)
    : schedule_(schedule),
      links_(links),
      counts_(counts_of(links)),
      order_(lane_order(like, links)),
      shape_(permuted(linked_shape(like.shape, links), order_)),
      builder_(joined(counts_, shape_)) {}

Expr Taps::table(const Links& links, DType type, const Entry& entry, std::optional<double> padding) {
  const int which = static_cast<int>(&links - links_.data());
  const int64_t size = std::ssize(links.lists);
  const Tensor elements(type, {counts_[which], size});
  auto* next = static_cast<std::byte*>(elements.data());
  for (size_t tap = 0; std::cmp_less(tap, counts_[which]); ++tap)
    for (int64_t i = 0; i < size; ++i, next += size_of(type)) {
      const auto& list = links.lists[i];
      const Links::Link link = list.empty() ? Links::Link{} : list[std::min(tap, list.size() - 1)];
      expr::store_element(type, next, expr::bits_of(type, padding && tap >= list.size() ? *padding : entry(i, link)));
    }
  Access access = schedule_.constant(elements);
  access.strides = Dims::filled(counts_.size() + shape_.size(), 0);
  access.strides[which] = size;
  access.strides[counts_.size() + inverse_order(order_)[links.axis]] = 1;
  return builder_.load(access);
}

Expr Taps::load(Source source) {
  if (source.shape[order_.back()] > 1 && std::abs(source.strides[order_.back()]) > 1) {
    Field field = Field::load(source, source.shape);
    source = {schedule_.store(field, order_), source.shape};
  }
  const DType type = index_type(reach_of(source.shape, source.strides).size() * size_of(source.dtype));
  Expr offset;
  for (const Links& along : links_) {
    const int64_t stride = std::exchange(source.strides[along.axis], 0);
    const Expr step = table(along, type, [&](int64_t, const Links::Link& link) { return link.index * stride; });
    offset = offset.formula ? offset + step : step;
  }
  source.strides = joined(Dims::filled(counts_.size(), 0), permuted(source.strides, order_));
  return builder_.load_at(source, offset);
}

Expr Taps::reduce(expr::Reducer reducer, Expr term) const {
  return element_count(counts_) > 1 ? expr::reduce(reducer, term) : term;
}

Field Taps::finish(Expr result, DType dtype) {
  const AxisSet taps = element_count(counts_) > 1 ? axes_between(0, counts_.size()) : 0;
  Field field = builder_.finish_reduced(result, dtype, shape_, taps, true);
  schedule_.store(field, identity_order(shape_.size()));
  field.transpose(inverse_order(order_));
  return field;
}

Field weighted_sums(Schedule& schedule, Field x, std::span<const Links> links) {
  constexpr int64_t most_taps = 16;  // Past this, a pass for each axis is less work.
  const DType dtype = x.dtype, wide = expr::compute_type(dtype);
  while (!links.empty()) {
    size_t count = 1;
    while (count < std::min<size_t>(links.size(), 3) && element_count(counts_of(links.first(count + 1))) <= most_taps)
      ++count;
    const Source source = schedule.source(x);
    Taps taps(schedule, source, links.first(count));
    Expr weight;
    for (const Links& along : links.first(count)) {
      const Expr factor = taps.table(
          along, wide, [](int64_t, const Links::Link& link) { return link.weight; }, 0);
      weight = weight.formula ? weight * factor : factor;
    }
    const Expr term = select(equal(weight, 0), 0, taps.load(source) * weight);  // Padding must not spread a NaN.
    links = links.subspan(count);
    x = taps.finish(taps.reduce(expr::Reducer::sum, term), links.empty() ? dtype : wide);
  }
  return x;
}

}  // namespace kiln::ops
