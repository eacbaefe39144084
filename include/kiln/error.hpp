#pragma once

#include <stdexcept>
#include <string>

#define KILN_API __attribute__((visibility("default")))

namespace kiln {

/// The one exception that Kiln throws.
class KILN_API Error : public std::runtime_error {
 public:
  enum class Kind {
    invalid,        ///< The request is wrong.
    unsupported,    ///< The request is sound, but Kiln can't do it.
    out_of_memory,  ///< An allocation failed.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace kiln
