// What the readers of protobuf messages share. Field numbers are those of onnx.proto.
#pragma once

#include <protozero/pbf_reader.hpp>
#include <string>
#include <string_view>
#include <utility>

namespace kiln::onnx {

/// Cases for a switch on `tag_and_type()`. A field of another wire type matches none, and is skipped as unknown.
constexpr uint32_t varint_field(uint32_t n) { return protozero::tag_and_type(n, protozero::pbf_wire_type::varint); }
constexpr uint32_t float_field(uint32_t n) { return protozero::tag_and_type(n, protozero::pbf_wire_type::fixed32); }
constexpr uint32_t bytes_field(uint32_t n) {
  return protozero::tag_and_type(n, protozero::pbf_wire_type::length_delimited);
}

inline protozero::pbf_reader fields_of(std::string_view message) { return {message.data(), message.size()}; }

inline std::string_view get_bytes(protozero::pbf_reader& reader) {
  const protozero::data_view bytes = reader.get_view();
  return {bytes.data(), bytes.size()};
}

/// Visits the current field of a list of integers, which a writer may or may not have packed.
template <class Visit>
void for_each_integer(protozero::pbf_reader& reader, Visit&& visit) {
  if (reader.wire_type() == protozero::pbf_wire_type::varint)
    visit(reader.get_int64());
  else
    for (const int64_t value : reader.get_packed_int64()) visit(value);
}

/// The last value of a field that holds text or a message; empty if there is none.
inline std::string_view find_bytes(std::string_view message, uint32_t number) {
  std::string_view found;
  for (auto reader = fields_of(message); reader.next(number, protozero::pbf_wire_type::length_delimited);)
    found = get_bytes(reader);
  return found;
}

inline int64_t find_integer(std::string_view message, uint32_t number, int64_t fallback) {
  for (auto reader = fields_of(message); reader.next(number, protozero::pbf_wire_type::varint);)
    fallback = reader.get_int64();
  return fallback;
}

/// Reads a StringStringEntryProto.
inline std::pair<std::string, std::string> parse_entry(std::string_view message) {
  return {std::string(find_bytes(message, 1)), std::string(find_bytes(message, 2))};
}

}  // namespace kiln::onnx
