"""Rules for ATen's elementwise operators, and for those that make tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch

import kiln
from kiln import DType, Value
from kiln._dtypes import FLOATS
from kiln.torch._lowering import Call, cast, example, kiln_type, lowers, require, wide_type, widened


def _promoted(call: Call, dtype: DType, *operands: Any) -> list[Any]:
    """In one type. As in PyTorch, a number beside 16-bit floats is not rounded to them. Booleans count as bytes."""
    if any(not isinstance(operand, Value) or operand.dtype != dtype for operand in operands):
        dtype = wide_type(dtype)
    dtype = kiln.u8 if dtype == kiln.boolean else dtype
    return [None if operand is None else call.value(operand, dtype) for operand in operands]


def _formula(names: str, formula: Callable[..., Value]) -> None:
    """All of the operator's arguments are operands, and take the result's type."""
    lowers(*names.split())(lambda call, *operands: formula(*_promoted(call, call.dtype, *operands)))


def _wide_formula(names: str, formula: Callable[..., Value]) -> None:
    """The same, for a formula with numbers of its own."""
    lowers(*names.split())(lambda call, *operands: formula(*_promoted(call, wide_type(call.dtype), *operands)))


def _comparison(name: str, compare: Callable[..., Value]) -> None:
    def rule(call: Call, a: Value, b: Any) -> Value:
        first, second = map(example, call.node.args)
        stand_in = 0.0 if isinstance(second, torch.SymFloat) else 0 if isinstance(second, torch.SymInt) else second
        dtype = kiln_type(torch.result_type(first, stand_in))
        return compare(call.value(a, dtype), call.value(b, dtype))

    lowers(f"{name}.Tensor", f"{name}.Scalar")(rule)


def _logical(name: str, function: Callable[..., Value]) -> None:
    lowers(name)(lambda _, *operands: function(*(cast(operand, kiln.boolean) for operand in operands)))


def _bitwise(name: str, function: Callable[..., Value]) -> None:
    names = (name, f"{name}.Tensor", f"{name}.Scalar", f"{name}.Scalar_Tensor")
    lowers(*names)(lambda call, *operands: function(*(call.value(operand, call.dtype) for operand in operands)))


# fmt: off
for _name in [
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "expm1", "floor",
    "leaky_relu", "log", "log1p", "maximum", "minimum", "mish", "neg", "reciprocal", "relu", "round", "rsqrt",
    "sigmoid", "sign", "silu", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
]:
    _formula(_name, getattr(kiln, _name))
# fmt: on
_formula("mul.Tensor mul.Scalar", kiln.mul)
_formula("div.Tensor div.Scalar", kiln.div)
_formula("fmod.Tensor fmod.Scalar", kiln.fmod)
_formula("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", kiln.remainder)
_formula("pow.Tensor_Tensor pow.Scalar", kiln.pow)
_formula("clamp clamp.Tensor hardtanh", kiln.clip)
_formula("hardswish", kiln.hard_swish)
_formula("prims.fma", lambda a, b, c: a * b + c)
_wide_formula("hardsigmoid", kiln.hard_sigmoid)
_wide_formula("exp2", lambda x: kiln.pow(2.0, x))
_wide_formula("log2", lambda x: kiln.log(x) / math.log(2))
_wide_formula("log10", lambda x: kiln.log(x) / math.log(10))
_wide_formula("elu", lambda x, alpha, scale, slope: kiln.where(x > 0, x, kiln.expm1(x * slope) * alpha) * scale)
_formula("fmax", lambda a, b: kiln.where(kiln.is_nan(b) | (a > b), a, b))
_formula("fmin", lambda a, b: kiln.where(kiln.is_nan(b) | (a < b), a, b))
_formula("threshold_backward", lambda dy, x, threshold: kiln.where(x <= threshold, 0, dy))

_comparison("eq", kiln.equal)
_comparison("ne", kiln.not_equal)
_comparison("lt", kiln.less)
_comparison("le", kiln.less_equal)
_comparison("gt", kiln.greater)
_comparison("ge", kiln.greater_equal)
for _name in ("not", "and", "or", "xor"):
    _logical(f"logical_{_name}", getattr(kiln, f"bitwise_{_name}"))
    _bitwise(f"bitwise_{_name}", getattr(kiln, f"bitwise_{_name}"))
lowers("isnan")(lambda _, x: kiln.is_nan(x))
lowers("isinf")(lambda _, x: kiln.is_inf(x))


@lowers("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")
def _add(call: Call, a: Any, b: Any, alpha: Any) -> Value:
    if isinstance(alpha, int | float) and alpha == 1:
        a, b = _promoted(call, call.dtype, a, b)
    else:
        a, b, alpha = _promoted(call, call.dtype, a, b, alpha)
        b = b * alpha
    return a + b if call.node.target.overloadpacket is torch.ops.aten.add else a - b


@lowers("div.Tensor_mode", "div.Scalar_mode")
def _divide(call: Call, a: Any, b: Any, rounding: str | None) -> Value:
    a, b = _promoted(call, wide_type(call.dtype), a, b)
    if a.dtype not in FLOATS:
        return a // b if rounding == "floor" else kiln.div(a, b)
    if rounding != "floor":
        return kiln.trunc(cast(a / b, call.dtype)) if rounding else a / b
    # As Python does it: the quotient may have been rounded up to a whole number.
    rest = kiln.fmod(a, b)
    whole = kiln.round((a - rest) / b) - ((rest != 0) & ((rest < 0) ^ (b < 0))).astype(a.dtype)
    return kiln.where(b == 0, a / b, whole)


@lowers("pow.Tensor_Scalar")
def _power(call: Call, x: Value, exponent: Any) -> Value:
    x, power = _promoted(call, call.dtype, x, exponent)
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5):
        return kiln.sqrt(x) if exponent > 0 else kiln.rsqrt(x)
    return kiln.pow(x, power)


@lowers("where.self")
def _where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    return kiln.where(cast(condition, kiln.boolean), cast(a, call.dtype), cast(b, call.dtype))


@lowers("gelu")
def _gelu(_: Call, x: Value, approximate: str) -> Value:
    return kiln.gelu_tanh(x) if approximate == "tanh" else kiln.gelu(x)


@lowers("softplus")
def _softplus(call: Call, x: Value, beta: Any, threshold: Any) -> Value:
    x, beta, threshold = _promoted(call, call.dtype, x, beta, threshold)
    return kiln.where(x * beta > threshold, x, kiln.softplus(x * beta) / beta)


@lowers("clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type")
def _convert(_: Call, x: Value, *_options: Any) -> Value:
    return x


@lowers("copy", "copy_")
def _copy(call: Call, _target: None, source: Any, *_options: Any) -> Value:
    return kiln.expand(call.value(source, call.dtype), call.shape)


@lowers("full", "full_like", "fill.Scalar", "fill.Tensor")
def _full(call: Call, _shape: None, number: Any, *_options: Any) -> Value:
    return call.full(call.shape, number, call.dtype)


@lowers("scalar_tensor")
def _scalar(call: Call, number: Any, *_options: Any) -> Value:
    return call.value(number, call.dtype)


@lowers("_efficientzerotensor")
def _zeros(call: Call, *_options: Any) -> Value:
    return call.full(call.shape, 0, call.dtype)


@lowers("empty.memory_format", "empty_like", "empty_permuted", "empty_strided", "new_empty_strided")
def _empty(_: Call, *_options: Any) -> None:
    return None


@lowers("arange.start_step")
def _arange(call: Call, start: Any, _end: None, step: Any, *_options: Any) -> Value:
    whole = call.dtype not in FLOATS or all(isinstance(number, int | kiln.Size) for number in (start, step))
    require(call.dtype in FLOATS or not any(isinstance(n, float) for n in (start, step)), "its bounds are floats")
    dtype = kiln.s64 if whole else kiln.f64
    steps = cast(kiln.arange(call.value(0, kiln.s64), call.shape[0]), dtype)
    return steps * call.value(step, dtype) + call.value(start, dtype)


@lowers("prims.iota")
def _iota(call: Call, _length: None, start: Any, step: Any, *_options: Any) -> Value:
    return _arange(call, start, None, step)


@lowers("native_dropout_backward")
def _dropout_gradient(call: Call, dy: Value, mask: Value, scale: Any) -> Value:
    dy = widened(dy)
    return dy * (cast(mask, dy.dtype) * call.value(scale, dy.dtype))
