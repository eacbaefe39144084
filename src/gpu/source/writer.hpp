// Writes one kernel's source, and collects what is passed to it.
#pragma once

#include <map>
#include <unordered_map>

#include "base/errors.hpp"
#include "gpu/driver.hpp"

namespace kiln::gpu {

/// A name or an expression in a kernel. One that is handed around needs no parentheses.
using Code = std::string;
using Codes = std::vector<Code>;

/// What a value of a type is called in a kernel. Narrow types have their compute type's name.
std::string_view type_name(DType type);
/// `bits` is as in expr::Bits.
Code literal(DType type, uint64_t bits);

class Writer {
 public:
  /// Closes a block of statements when it ends.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(Writer& writer) : writer_(writer) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { writer_.close(); }

   private:
    Writer& writer_;
  };

  /// The step tells whether the type `Index` needs 64 bits.
  Writer(const Driver& driver, const ops::Step& step, std::string name, int threads);

  template <class... Args>
  void line(std::string_view format, const Args&... args) {
    add_line(text(format, args...));
  }
  /// Such as a loop or a branch.
  template <class... Args>
  Scope block(std::string_view format, const Args&... args) {
    open(text(format, args...));
    return Scope(*this);
  }
  /// A loop that the compiler unrolls, so that it can index registers.
  Scope unrolled(std::string_view counter, int64_t count);
  /// A branch, or for an empty condition a plain block.
  Scope when(const Code& condition);
  void open(const std::string& head);
  void close();
  /// Adds text ahead of the kernel, once.
  void define(std::string_view functions);

  /// Names a value that never changes. Within its block the same text gets the same name, so nothing is computed twice.
  template <class... Args>
  Code let(std::string_view type, std::string_view format, const Args&... args) {
    return named(type, text(format, args...));
  }
  template <class... Args>
  Code index(std::string_view format, const Args&... args) {
    return let("Index", format, args...);
  }
  /// A new variable, or a copy of what one holds now.
  Code variable(std::string_view type, const Code& value);
  /// An array of registers.
  Code array(std::string_view type, int64_t count, const Code& value);
  /// An array in the memory that a block's threads share. Arrays that are given one name are one.
  Code local_array(std::string_view type, int64_t count, std::string name = {});

  /// A size or a stride, passed at launch so that another one needs no new code.
  Code size(int64_t value);
  /// The same as a long, whatever `Index` is.
  Code wide_size(int64_t value);
  Code pointer(int operand);
  Code image(int operand);
  Code position(int operand);
  Code tensor_map(int operand, TensorMap map);

  Code sum(const Code& a, const Code& b);
  Code sum(const Code& a, int64_t b) { return sum(a, std::to_string(b)); }
  Code product(const Code& a, const Code& b);
  Code product(const Code& a, int64_t b) { return product(a, std::to_string(b)); }
  /// Conditions, of which an empty one always holds.
  Code both(const Code& a, const Code& b);
  /// Whether an index is from 0 up to `end`.
  Code is_below(const Code& index, const Code& end);
  /// The index if it is below `end`, and otherwise 0.
  Code or_zero(const Code& index, int64_t end);
  /// The quotient and the remainder of an index that is not negative.
  std::pair<Code, Code> divide(const Code& index, int64_t divisor);
  /// A row-major position as an index on each axis.
  Codes unravel(Code position, const Dims& extents);
  /// Where a row-major position lies. Axes that continue one another cost no division.
  Code offset(const Code& position, const Dims& extents, const Dims& strides);

  /// Waits for the kernel ahead. Without this call, that comes first. No memory may be touched before it.
  void begin();
  Launch finish(int64_t blocks);

  const Capabilities& device;
  const int threads;
  int cluster = 1;
  int resident_blocks = 1;  ///< How many blocks should fit a unit at once, which limits their registers.
  int dynamic_bytes = 0;

 private:
  void add_line(const std::string& statement);
  Code named(std::string_view type, Code value);
  Code parameter(const Code& name, std::string declaration, Parameter parameter);

  const Driver& driver_;
  std::string name_, definitions_, declarations_, setup_, body_;
  bool is_wide_, has_begun_ = false;
  int next_name_ = 0;
  std::vector<std::unordered_map<Code, Code>> scopes_{1};
  std::map<Code, std::pair<std::string_view, int64_t>> local_arrays_;
  std::map<int64_t, Code> sizes_;
  std::vector<Code> parameter_names_;
  Launch launch_;
};

}  // namespace kiln::gpu
