from typing import Literal

Kind = Literal["invalid", "unsupported", "out_of_memory"]


class Error(RuntimeError):
    """What Kiln raises. `kind` tells a wrong request from one that Kiln can't do, and from a lack of memory."""

    __module__ = "kiln"

    def __init__(self, message: str, kind: Kind = "invalid") -> None:
        super().__init__(message)
        self.kind = kind
