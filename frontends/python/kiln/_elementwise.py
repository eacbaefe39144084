"""One function for each operator in the library's elementwise table. _elementwise.pyi gives their types."""

import string
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from kiln import _core, _operators
from kiln._graph import apply


def _define(name: str, arity: int) -> Callable[..., Any]:
    def body(*operands: Any, out: Any = None) -> Any:
        return apply("elementwise", name, operands)

    names = "x" if arity == 1 else string.ascii_lowercase[:arity]
    out = Parameter("out", Parameter.KEYWORD_ONLY, default=None)
    vars(body)["__signature__"] = Signature([*(Parameter(each, Parameter.POSITIONAL_ONLY) for each in names), out])
    body.__name__ = body.__qualname__ = name
    body.__doc__ = f"The elementwise {name}. Operands broadcast as in NumPy."
    return _operators.operator(body)


__all__ = [name for name in _core.elementwise_arities if not hasattr(_operators, name)]
globals().update({name: _define(name, _core.elementwise_arities[name]) for name in __all__})
