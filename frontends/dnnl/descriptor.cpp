// Primitive descriptors: their creation, their cache and their queries.
#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <bit>
#include <list>
#include <mutex>
#include <unordered_map>

#include "builder.hpp"
#include "settings.hpp"
#include "verbose.hpp"

namespace kiln::dnnl {
namespace {

/// The primitives that were asked for last.
class Cache {
 public:
  static Cache& instance() {
    // Never destroyed, since other threads may run while the process exits. A forked child finds it unlocked.
    static Cache* const cache = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Cache;
    }();
    return *cache;
  }

  std::shared_ptr<const Primitive> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  void add(const std::string& key, const std::shared_ptr<const Primitive>& primitive) {
    if (const std::scoped_lock lock(mutex_); !index_.contains(key)) {
      entries_.emplace_front(key, primitive);
      index_.emplace(entries_.front().first, entries_.begin());
    }
    trim();
  }

  void trim() {
    Entries evicted;  // Destroyed after the lock is released.
    const std::scoped_lock lock(mutex_);
    while (std::ssize(entries_) > capacity) {
      index_.erase(entries_.back().first);
      evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
    }
  }

  std::atomic<int> capacity = number_variable("PRIMITIVE_CACHE_CAPACITY", 1024);

 private:
  using Entries = std::list<std::pair<std::string, std::shared_ptr<const Primitive>>>;
  std::mutex mutex_;
  Entries entries_;
  std::unordered_map<std::string_view, Entries::iterator> index_;
};

Words key_of(const Request& request, const dnnl_primitive_attr& attributes) {
  Words key;
  key.reserve(2048);
  key << request.kind << request.propagation << omp_get_max_threads() << std::ssize(request.arguments);
  for (const auto& [argument, layout] : request.arguments) key << argument << (layout ? *layout : Layout());
  for (const auto& [query, parameter] : request.parameters)
    std::visit(
        [&]<class T>(const T& value) {
          if constexpr (std::is_same_v<T, std::vector<float>>)
            for (float number : value) key << std::bit_cast<int32_t>(number);
          else if constexpr (std::is_same_v<T, float>)
            key << std::bit_cast<int32_t>(value);
          else
            key << value;
        },
        parameter);
  key << attributes;
  return key;
}

/// Sizes that come at run time are checked, and weights are packed, for an example.
Layout example_of(const Layout& layout) {
  support(!layout.is_any(), "a layout of `any` with run-time sizes");
  Dims dims = layout.dims;
  for (int axis = 0; axis < dims.size(); ++axis)
    if (dims[axis] == run_time) dims[axis] = axis + 2 < dims.size() ? 2 : 256;
  return Layout::dense(dims, layout.type);
}

std::shared_ptr<const Primitive> build(const Request& request, const dnnl_primitive_attr& attributes,
                                       const Recipe& recipe) {
  const auto primitive =
      std::make_shared<Primitive>(Primitive{request.kind, request.propagation, request.parameters, attributes});
  for (const auto& [argument, layout] : request.arguments) {
    if (layout && layout->is_run_time()) primitive->recipe = recipe;
    primitive->layouts[argument] = !layout ? Layout() : layout->is_run_time() ? example_of(*layout) : *layout;
  }
  support(!primitive->recipe || is_one_of(request.kind, dnnl_matmul, dnnl_reorder), "run-time sizes here");
  Builder builder(*primitive);
  recipe(builder);
  builder.plan();
  for (const auto& [argument, layout] : request.arguments)
    if (layout && layout->is_run_time()) primitive->layouts[argument] = *layout;
  return primitive;
}

bool is_output(const Primitive& primitive, int argument) {
  return std::ranges::count(primitive.outputs, argument, &Primitive::Port::argument) > 0;
}

/// The argument that a query by role and index means: the index counts those of that role that the primitive has.
int argument_of(const Primitive& primitive, dnnl_query_t what, int index) {
  const int gradient = is_one_of(what, dnnl_query_diff_src_md, dnnl_query_diff_weights_md, dnnl_query_diff_dst_md)
                           ? DNNL_ARG_DIFF_SRC - DNNL_ARG_SRC
                           : 0;
  const bool writes_statistics = is_output(primitive, DNNL_ARG_VARIANCE);
  std::vector<int> candidates;
  switch (what) {
    case dnnl_query_exec_arg_md: return index;
    case dnnl_query_workspace_md: return index == 0 ? DNNL_ARG_WORKSPACE : 0;
    case dnnl_query_scratchpad_md: return index == 0 ? DNNL_ARG_SCRATCHPAD : 0;
    case dnnl_query_src_md:
    case dnnl_query_diff_src_md:
      if (primitive.layouts.contains(DNNL_ARG_MULTIPLE_SRC) && !gradient)
        return index < DNNL_ARG_MULTIPLE_SRC ? DNNL_ARG_MULTIPLE_SRC + index : 0;
      candidates = {DNNL_ARG_SRC, DNNL_ARG_SRC_1, DNNL_ARG_SRC_2, DNNL_ARG_SRC_3};
      if (primitive.layouts.contains(DNNL_ARG_SCALE) && !gradient) candidates = {DNNL_ARG_SRC};
      if (!writes_statistics) candidates.insert(candidates.end(), {DNNL_ARG_MEAN, DNNL_ARG_VARIANCE});
      break;
    case dnnl_query_dst_md:
    case dnnl_query_diff_dst_md:
      candidates = {DNNL_ARG_DST, DNNL_ARG_DST_1, DNNL_ARG_DST_2};
      if (writes_statistics) candidates.insert(candidates.end(), {DNNL_ARG_MEAN, DNNL_ARG_VARIANCE});
      break;
    default:
      candidates = {DNNL_ARG_WEIGHTS,
                    DNNL_ARG_WEIGHTS_1,
                    DNNL_ARG_WEIGHTS_2,
                    DNNL_ARG_WEIGHTS_3,
                    DNNL_ARG_BIAS,
                    gradient ? DNNL_ARG_DIFF_SCALE - gradient : DNNL_ARG_SCALE,
                    gradient ? DNNL_ARG_DIFF_SHIFT - gradient : DNNL_ARG_SHIFT};
      std::erase_if(candidates, [&](int argument) { return primitive.layout(argument + gradient).rank() == 0; });
  }
  for (int argument : candidates)
    if (primitive.layouts.contains(argument + gradient) && index-- == 0) return argument + gradient;
  return 0;
}

}  // namespace

const Layout& Primitive::layout(int argument) const {
  static const auto* const none = new Layout;
  const auto found = layouts.find(argument);
  return found == layouts.end() ? *none : found->second;
}

std::shared_ptr<const Primitive> primitive_for(const Request& request, const_dnnl_primitive_attr_t attributes,
                                               const Recipe& recipe, bool* was_cached) {
  if (!attributes) {
    const dnnl_primitive_attr usual{};
    return primitive_for(request, &usual, recipe, was_cached);
  }
  const Words key = key_of(request, *attributes);
  std::shared_ptr<const Primitive> primitive = Cache::instance().find(key);
  give(was_cached, primitive != nullptr);
  if (primitive) return primitive;
  apply_isa_limit();
  Cache::instance().add(key, primitive = build(request, *attributes, recipe));
  return primitive;
}

dnnl_status_t create(dnnl_primitive_desc_t* descriptor, dnnl_engine_t engine, const_dnnl_primitive_attr_t attributes,
                     const Request& request, const Recipe& recipe) {
  const auto make = [&] {
    at(engine);
    const Stopwatch watch(Verbose::create);
    dnnl_primitive_desc made;
    made.primitive = primitive_for(request, attributes, recipe, &made.was_cached);
    made.milliseconds = watch ? watch.milliseconds() : 0;
    return made;
  };
  return hand_out(descriptor, make, dnnl_prim_kind2str(request.kind));
}

Request request_of_many(dnnl_primitive_kind_t kind, const Layout* result, int count, const Layout* const* sources,
                        Parameters parameters) {
  Request request{kind, dnnl_prop_kind_undef, {{DNNL_ARG_DST, result}}, std::move(parameters)};
  for (int i = 0; i < count; ++i) request.arguments.emplace_back(DNNL_ARG_MULTIPLE_SRC + i, sources[i]);
  return request;
}

Layout like_forward(const Layout* gradient, const_dnnl_primitive_desc_t forward) {
  Layout chosen = gradient ? *gradient : Layout();
  if (chosen.is_any() && forward)
    guarded([&] { chosen = forward->primitive->layout(DNNL_ARG_DST).like(chosen.dims, chosen.type); });
  return chosen;
}

std::pair<int, const Layout*> workspace_of(const_dnnl_primitive_desc_t forward) {
  return {DNNL_ARG_WORKSPACE, forward ? &forward->primitive->layout(DNNL_ARG_WORKSPACE) : nullptr};
}

Dims spatial(const dnnl_dim_t* list, const Layout* tensor) {
  const int count = tensor ? std::max(tensor->rank() - 2, 0) : 0;
  return list ? Dims(list, list + count) : Dims::filled(count, 0);
}

Parameters window_parameters(dnnl_alg_kind_t algorithm, const Layout* image, const dnnl_dim_t* strides,
                             const dnnl_dim_t* dilations, const dnnl_dim_t* before, const dnnl_dim_t* after) {
  return {{dnnl_query_alg_kind, algorithm},
          {dnnl_query_strides, spatial(strides, image)},
          {dnnl_query_dilations, spatial(dilations, image)},
          {dnnl_query_padding_l, spatial(before, image)},
          {dnnl_query_padding_r, spatial(after ? after : before, image)}};
}

const char* implementation_name() {
  static const auto* const name = new std::string(text("kiln:{}", cpu_isa()));
  return name->c_str();
}

}  // namespace kiln::dnnl

using namespace kiln::dnnl;

dnnl_status_t dnnl_primitive_desc_query(const_dnnl_primitive_desc_t primitive_desc, dnnl_query_t what, int index,
                                        void* result) {
  if (!primitive_desc || !result) return dnnl_invalid_arguments;
  const Primitive& primitive = *primitive_desc->primitive;
  const auto answer = [&]<class T>(const T& value) {
    if constexpr (std::is_class_v<T>)
      *static_cast<const void**>(result) = &*value.begin();
    else
      *static_cast<T*>(result) = value;
    return dnnl_success;
  };
  if ((what > dnnl_query_some_md && what <= dnnl_query_scratchpad_md) || what == dnnl_query_exec_arg_md)
    return answer(&primitive.layout(argument_of(primitive, what, index)));
  for (const auto& [query, parameter] : primitive.parameters)
    if (query == what) return std::visit(answer, parameter);
  const auto is_read = [&](const Primitive::Port& port) {
    return port.argument != Primitive::unread && !is_output(primitive, port.argument) &&
           !primitive.attributes.factors.contains(port.argument);
  };
  const bool borrows = primitive.program && primitive.attributes.scratchpad_mode == dnnl_scratchpad_mode_library;
  switch (what) {
    case dnnl_query_engine:
    case dnnl_query_scratchpad_engine:
    case dnnl_query_reorder_src_engine:
    case dnnl_query_reorder_dst_engine: return answer(cpu_engine());
    case dnnl_query_primitive_kind: return answer(primitive.kind);
    case dnnl_query_prop_kind: return primitive.propagation ? answer(primitive.propagation) : dnnl_unimplemented;
    case dnnl_query_impl_info_str: return answer(implementation_name());
    case dnnl_query_num_of_inputs_s32:
      return answer(static_cast<int>(std::ranges::count_if(primitive.inputs, is_read)));
    case dnnl_query_num_of_outputs_s32: return answer(static_cast<int>(primitive.outputs.size()));
    case dnnl_query_memory_consumption_s64: return answer(borrows ? primitive.program->scratch_bytes() : 0);
    case dnnl_query_cache_blob_id_size_s64: return answer(int64_t{0});
    case dnnl_query_cache_blob_id: return answer(static_cast<const uint8_t*>(nullptr));
    default: return dnnl_unimplemented;
  }
}

const_dnnl_memory_desc_t dnnl_primitive_desc_query_md(const_dnnl_primitive_desc_t primitive_desc, dnnl_query_t what,
                                                      int index) {
  const_dnnl_memory_desc_t layout = nullptr;
  if (what > dnnl_query_some_md) dnnl_primitive_desc_query(primitive_desc, what, index, static_cast<void*>(&layout));
  return layout;
}

int dnnl_primitive_desc_query_s32(const_dnnl_primitive_desc_t primitive_desc, dnnl_query_t what, int index) {
  int number = 0;
  if (is_one_of(what, dnnl_query_num_of_inputs_s32, dnnl_query_num_of_outputs_s32))
    dnnl_primitive_desc_query(primitive_desc, what, index, &number);
  return number;
}

dnnl_status_t dnnl_primitive_desc_next_impl(dnnl_primitive_desc_t primitive_desc) {
  return primitive_desc ? dnnl_last_impl_reached : dnnl_invalid_arguments;
}

dnnl_status_t dnnl_primitive_desc_clone(dnnl_primitive_desc_t* primitive_desc,
                                        const_dnnl_primitive_desc_t existing_primitive_desc) {
  return hand_out(primitive_desc, [&] { return at(existing_primitive_desc); });
}

dnnl_status_t dnnl_primitive_desc_get_attr(const_dnnl_primitive_desc_t primitive_desc,
                                           const_dnnl_primitive_attr_t* attr) {
  return guarded([&] { at(attr) = &at(primitive_desc).primitive->attributes; });
}

dnnl_status_t dnnl_primitive_desc_destroy(dnnl_primitive_desc_t primitive_desc) { return destroy(primitive_desc); }

dnnl_status_t dnnl_get_primitive_cache_capacity(int* capacity) {
  return guarded([&] { at(capacity) = Cache::instance().capacity; });
}

dnnl_status_t dnnl_set_primitive_cache_capacity(int capacity) {
  return guarded([&] {
    require(capacity >= 0, "the capacity is {}", capacity);
    Cache::instance().capacity = capacity;
    Cache::instance().trim();
  });
}
