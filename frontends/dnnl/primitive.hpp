// What all primitives share: a problem becomes a graph, and that a planned program.
#pragma once

#include <functional>
#include <variant>

#include "attributes.hpp"
#include "memory.hpp"

namespace kiln::dnnl {

class Builder;
/// Builds a problem's graph. It may refer to the arguments of the call that creates the primitive, unless the problem
/// may have run-time sizes, so each of those must also be among the problem's parameters.
using Recipe = std::function<void(Builder&)>;

/// What a query about an operation gives.
using Parameter = std::variant<int, int64_t, float, Dims, std::vector<float>>;
using Parameters = std::vector<std::pair<dnnl_query_t, Parameter>>;

/// A call that creates a primitive descriptor. An argument's descriptor may be null.
struct Request {
  dnnl_primitive_kind_t kind;
  dnnl_prop_kind_t propagation;
  std::vector<std::pair<int, const Layout*>> arguments;
  Parameters parameters = {};
};

struct Primitive {
  /// An argument that the program reads or writes, some bytes past its handle.
  struct Port {
    int argument;
    int64_t offset;
  };
  /// Stands for a tensor of which only the shape matters.
  static constexpr int unread = -1;

  dnnl_primitive_kind_t kind;
  dnnl_prop_kind_t propagation;
  Parameters parameters;
  dnnl_primitive_attr attributes;
  std::map<int, Layout> layouts;  ///< By argument.

  std::vector<Port> inputs, outputs;
  int packed_argument = 0;
  std::optional<PlannedProgram> program;  ///< None if there is nothing to write.
  Recipe recipe;                          ///< Kept if sizes come at run time.

  const Layout& layout(int argument) const;
  template <class T>
  T parameter(dnnl_query_t what, T otherwise = {}) const {
    for (const auto& [query, value] : parameters)
      if (query == what) return std::get<T>(value);
    return otherwise;
  }
};

/// Builds and plans the primitive, unless the cache has it.
std::shared_ptr<const Primitive> primitive_for(const Request& request, const_dnnl_primitive_attr_t attributes,
                                               const Recipe& recipe, bool* was_cached = nullptr);
/// The same, for a function of the C interface.
dnnl_status_t create(dnnl_primitive_desc_t* descriptor, dnnl_engine_t engine, const_dnnl_primitive_attr_t attributes,
                     const Request& request, const Recipe& recipe);

/// A request with any number of sources.
Request request_of_many(dnnl_primitive_kind_t kind, const Layout* result, int count, const Layout* const* sources,
                        Parameters parameters);
/// What a backward pass takes from the forward one, if it is given: the layout for a gradient of `any`, and the
/// workspace.
Layout like_forward(const Layout* gradient, const_dnnl_primitive_desc_t forward);
std::pair<int, const Layout*> workspace_of(const_dnnl_primitive_desc_t forward);

/// One number for each spatial axis of a tensor. A null list gives zeros.
Dims spatial(const dnnl_dim_t* list, const Layout* tensor);
/// The parameters of a sliding window.
Parameters window_parameters(dnnl_alg_kind_t algorithm, const Layout* image, const dnnl_dim_t* strides,
                             const dnnl_dim_t* dilations, const dnnl_dim_t* before, const dnnl_dim_t* after);

/// What `impl_info_str` gives.
const char* implementation_name();

}  // namespace kiln::dnnl

struct dnnl_primitive_desc {
  std::shared_ptr<const kiln::dnnl::Primitive> primitive;
  bool was_cached = false;
  double milliseconds = 0;  ///< That it took to create, if ONEDNN_VERBOSE asks.
};
