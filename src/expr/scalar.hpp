// What each operation means, on one element held as bits. Every interpreter and constant folder uses these.
#pragma once

#include <cstdint>

#include "expr/formula.hpp"

namespace kiln::expr {

/// A value of a compute type, in the low bits, with the rest zero. True is 1.
using Bits = uint64_t;

Bits bits_of(DType type, double value);
Bits bits_of_integer(DType type, int64_t value);
double number_of(DType type, Bits bits);
int64_t integer_of(DType type, Bits bits);

/// Reads an element and widens it to its compute type, and the reverse.
Bits load_element(DType storage, const void* address);
void store_element(DType storage, void* address, Bits bits);

/// Any node from `add` to `narrow`. `argument_type` is its first argument's.
Bits evaluate(const Node& node, DType argument_type, Bits a, Bits b, Bits c);

}  // namespace kiln::expr
