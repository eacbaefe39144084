// Problems, as the descriptors of oneDNN's benchdnn state them.
#pragma once

#include <kiln/ops.hpp>
#include <map>
#include <string_view>

namespace kiln::cli {

struct MatmulProblem {
  Dims left, right;
};

/// A convolution, a deconvolution or, with no output channels, a pooling.
struct WindowProblem {
  int64_t groups = 1, batch = 2, input_channels = 0, output_channels = 0;
  Dims input, kernel;
  /// Padding is negative where the output's size leaves a part of the input unread.
  Window window;
};

/// A run of names and numbers, such as mb1ic64ih56.
class Entries {
 public:
  explicit Entries(std::string_view text);

  bool has(const std::string& key) const { return values_.contains(key); }
  int64_t get(const std::string& key, int64_t fallback) const { return has(key) ? values_.at(key) : fallback; }
  int64_t positive(const std::string& key, int64_t fallback = 0) const;
  /// Whether anything about an axis differs from its default.
  bool mention(const std::string& axis) const;
  /// The spatial sizes of the input, 'i', or of the output, 'o'. There may be none.
  Dims image(char side = 'i') const;

 private:
  std::map<std::string, int64_t> values_;
};

/// The functions below take a descriptor without its name.
std::string_view without_name(std::string_view text);
MatmulProblem parse_matmul(std::string_view text);
WindowProblem parse_window(std::string_view text, bool deconvolution);

}  // namespace kiln::cli
