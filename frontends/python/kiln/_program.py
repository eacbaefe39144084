from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kiln import _core
from kiln._errors import Error

Inputs = Sequence[Any] | Mapping[str, Any]


@dataclass(frozen=True)
class Port:
    """An input or output of a program. Its shape may hold `kiln.dynamic`."""

    name: str
    dtype: _core.DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """One fused step of a program, planned for particular input shapes. Only a profile fills in the times."""

    nest: str
    operators: str
    label: str
    problem: str
    plan: str
    tasks: int
    flops: float
    bytes: float
    start: float
    seconds: float

    def __str__(self) -> str:
        time = f"{self.seconds * 1e6:.1f} us" if self.seconds else ""
        return "  ".join(filter(None, (self.nest, self.operators, self.label, self.problem, self.plan, time)))


def in_order(inputs: Inputs, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(inputs, list | tuple):
        return inputs
    if not isinstance(inputs, Mapping):
        raise Error(f"the inputs are a list, a tuple or a dict of arrays, not {type(inputs).__name__}")
    missing = [name for name in names if name not in inputs]
    if missing or len(inputs) > len(names):
        unknown = [name for name in inputs if name not in names]
        faults = [f"{word} inputs {found}" for word, found in (("missing", missing), ("unknown", unknown)) if found]
        raise Error(f"{' and '.join(faults)}; expected {list(names)}")
    return [inputs[name] for name in names]


class Program:
    """A compiled graph, from `kiln.compile`. Any number of threads may run it at once.

    Its methods take the input arrays as a list in the graph's order, or as a dict by name. On a GPU, arrays
    that are on the CPU are copied in, and if all are, the results are copied back.
    """

    def __init__(self, handle: _core.Program) -> None:
        self._handle = handle
        self.device = handle.device()
        self.inputs = tuple(Port(*port) for port in handle.inputs())
        self.outputs = tuple(Port(*port) for port in handle.outputs())
        self._names = [port.name for port in self.inputs]

    def run(self, inputs: Inputs, out: Sequence[Any] | None = None) -> list[Any]:
        """Returns the outputs: new arrays of the first input's library, or the arrays of `out`."""
        if out is not None and not isinstance(out, list | tuple):
            raise Error(f"out is a list or a tuple of arrays, not {type(out).__name__}")
        return self._handle.run(in_order(inputs, self._names), out)

    def explain(self, inputs: Inputs) -> list[Step]:
        """The steps that these inputs would run."""
        return [Step(*step) for step in self._handle.explain(in_order(inputs, self._names))]

    def profile(self, inputs: Inputs) -> list[Step]:
        """Runs once, and returns the steps with their times."""
        return [Step(*step) for step in self._handle.profile(in_order(inputs, self._names))]
