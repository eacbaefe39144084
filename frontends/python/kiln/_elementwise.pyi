from typing import Any, Protocol, TypeVar, overload

_A = TypeVar("_A")

class _Unary(Protocol):
    def __call__(self, x: _A, /, *, out: _A | None = None) -> _A: ...

class _Binary(Protocol):
    @overload
    def __call__(self, a: float, b: _A, /, *, out: _A | None = None) -> _A: ...
    @overload
    def __call__(self, a: _A, b: Any, /, *, out: _A | None = None) -> _A: ...

neg: _Unary
abs: _Unary
sign: _Unary
square: _Unary
reciprocal: _Unary
floor: _Unary
ceil: _Unary
round: _Unary
trunc: _Unary
sqrt: _Unary
rsqrt: _Unary
exp: _Unary
expm1: _Unary
log: _Unary
log1p: _Unary
erf: _Unary
sin: _Unary
cos: _Unary
tanh: _Unary
is_nan: _Unary
is_inf: _Unary
relu: _Unary
sigmoid: _Unary
silu: _Unary
gelu: _Unary
gelu_tanh: _Unary
normal_cdf: _Unary
softplus: _Unary
softsign: _Unary
mish: _Unary
hard_swish: _Unary
bitwise_not: _Unary
tan: _Unary
asin: _Unary
acos: _Unary
atan: _Unary
sinh: _Unary
cosh: _Unary
asinh: _Unary
acosh: _Unary
atanh: _Unary
log_sigmoid: _Unary
add: _Binary
sub: _Binary
mul: _Binary
div: _Binary
fmod: _Binary
remainder: _Binary
pow: _Binary
minimum: _Binary
maximum: _Binary
equal: _Binary
not_equal: _Binary
less: _Binary
less_equal: _Binary
greater: _Binary
greater_equal: _Binary
bitwise_and: _Binary
bitwise_or: _Binary
bitwise_xor: _Binary
