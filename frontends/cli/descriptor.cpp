#include "descriptor.hpp"

#include <algorithm>

#include "text.hpp"

namespace kiln::cli {
namespace {

constexpr std::string_view digits = "0123456789";

/// The entries that each spatial axis reads. One axis alone stands for those after it: a square or a cube.
std::string_view axes_of(const Entries& entries) {
  const bool height = entries.mention("h");
  const bool width = entries.mention("w");
  if (!entries.mention("d")) return !height ? "w" : width ? "hw" : "hh";
  if (height != width) fail("with a depth, expected both a height and a width, or neither");
  return height ? "dhw" : "ddd";
}

void add_axis(WindowProblem& problem, const Entries& entries, const std::string& axis, bool deconvolution) {
  const int64_t input = entries.positive("i" + axis);
  const int64_t kernel = entries.positive("k" + axis);
  const int64_t stride = entries.positive("s" + axis, 1);
  const int64_t dilation = entries.get("d" + axis, 0) + 1;  // Descriptors count the gaps.
  const int64_t extent = (kernel - 1) * dilation + 1;
  int64_t before = entries.get("p" + axis, 0);
  int64_t output = entries.get("o" + axis, 0);
  const bool deduces_padding = output != 0 && !entries.has("p" + axis);
  if (output == 0)
    output = deconvolution ? (input - 1) * stride + extent - 2 * before : (input + 2 * before - extent) / stride + 1;
  if (output <= 0) fail("o{} comes to {}; expected at least 1", axis, output);
  const int64_t padding =
      deconvolution ? (input - 1) * stride + extent - output : (output - 1) * stride + extent - input;
  if (deduces_padding) before = padding / 2;
  int64_t after = padding - before;
  if (!deconvolution && after < 0 && after > -stride) after = 0;  // No further window fits anyway.

  problem.input.push_back(input);
  problem.kernel.push_back(kernel);
  problem.window.strides.push_back(stride);
  problem.window.dilations.push_back(dilation);
  problem.window.pad_before.push_back(before);
  problem.window.pad_after.push_back(after);
}

}  // namespace

std::string_view without_name(std::string_view text) {
  text = text.substr(0, text.find('n'));  // The name comes last, and no other entry has an n.
  return text.substr(0, text.size() - text.ends_with('_'));
}

Entries::Entries(std::string_view text) {
  while (!text.empty()) {
    const std::string key(text.substr(0, text.find_first_of(digits)));
    constexpr std::string_view counts[] = {"g", "mb", "ic", "oc", "ls", "l", "t", "sic", "slc", "dhc", "dic"};
    const bool is_spatial = key.size() == 2 && std::string_view("ioksdp").find(key[0]) != std::string_view::npos &&
                            std::string_view("dhw").find(key[1]) != std::string_view::npos;
    // These fractions don't change a problem's time.
    const bool is_fraction = key == "eps" || key == "alpha" || key == "beta" || key == "k";
    if (!is_spatial && !is_fraction && std::ranges::count(counts, key) == 0)
      fail("{:?} is not an entry of a descriptor; expected one such as mb1ic64ih56oc64oh56kh3ph1", key);
    text.remove_prefix(key.size());
    const std::string_view number = text.substr(0, text.find_first_not_of(is_fraction ? "0123456789.e-+" : digits));
    if (number.empty()) fail("{} has no value", key);
    values_[key] = is_fraction ? 0 : parse_size(number);
    // The bound keeps a window's products from overflowing.
    if (values_[key] > INT32_MAX) fail("{} is {}; expected at most {}", key, number, INT32_MAX);
    text.remove_prefix(number.size());
    if (text.starts_with('_')) text.remove_prefix(1);
  }
}

int64_t Entries::positive(const std::string& key, int64_t fallback) const {
  if (get(key, fallback) == 0) fail("{} is missing or 0", key);
  return get(key, fallback);
}

bool Entries::mention(const std::string& axis) const {
  // Lists of poolings repeat a square's dilation, as in ih3kh3dh2dw2.
  const int64_t gaps = get("d" + axis, 0);
  const bool is_dilated = gaps != 0 && (axis != "w" || gaps != get("dh", 0));
  return is_dilated || get("s" + axis, 1) != 1 ||
         std::ranges::any_of(std::string_view("iokp"), [&](char kind) { return get(kind + axis, 0) != 0; });
}

Dims Entries::image(char side) const {
  Dims sizes;
  if (mention("d") || mention("h") || mention("w"))
    for (const char axis : axes_of(*this)) sizes.push_back(positive({side, axis}));
  return sizes;
}

MatmulProblem parse_matmul(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, ":");
  if (parts.size() < 2 || parts.size() > 3) fail("expected a matmul such as 128x768:768x3072");
  const MatmulProblem problem{parse_shape(parts[0]), parse_shape(parts[1])};
  if (problem.left.size() < 2 || problem.left.size() != problem.right.size())
    fail("the operands have {} and {} axes; expected the same number, 2 or more", problem.left.size(),
         problem.right.size());
  Dims result = problem.left;
  result.back() = problem.right.back();
  for (int axis = 0; axis < result.size() - 2; ++axis)
    if (result[axis] == 1) result[axis] = problem.right[axis];
  if (parts.size() == 3 && parse_shape(parts[2]) != result)
    fail("the result is given as {}; expected {}", to_string(parse_shape(parts[2])), to_string(result));
  return problem;
}

WindowProblem parse_window(std::string_view text, bool deconvolution) {
  const Entries entries(text);
  WindowProblem problem{entries.positive("g", 1), entries.get("mb", 2), entries.positive("ic")};
  if (entries.has("oc") || entries.has("g") || deconvolution) problem.output_channels = entries.positive("oc");
  if (problem.input_channels % problem.groups != 0 || problem.output_channels % problem.groups != 0)
    fail("ic and oc are {} and {}; expected multiples of g, {}", problem.input_channels, problem.output_channels,
         problem.groups);
  for (const char axis : axes_of(entries)) add_axis(problem, entries, {axis}, deconvolution);
  return problem;
}

}  // namespace kiln::cli
