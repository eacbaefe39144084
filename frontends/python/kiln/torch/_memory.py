"""Keeps the memory of large CPU tensors from one training step to the next.

PyTorch gives it back to the system, and faulting it in again can take a fifth of a step.
"""

import collections
import contextlib
import mmap
import threading
from collections.abc import Sequence

import numpy as np
import torch

LEAST_BYTES = 1 << 17


class _Pool:
    """Holds at most a quarter more than was ever in use at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[int, list[mmap.mmap]] = {}  # By size, the longest unused first.
        self._held = self._used = self._peak = 0
        # A tensor may die on any thread, and in the middle of `take`.
        self.returned: collections.deque[mmap.mmap] = collections.deque()

    def take(self, size: int) -> mmap.mmap:
        size += -size % (1 << size.bit_length() - 4)  # So that shapes that vary share blocks.
        with self._lock:
            self._collect()
            self._used += size
            self._peak = max(self._peak, self._used)
            if blocks := self._idle.pop(size, None):
                self._idle[size] = blocks
                return blocks.pop()
            self._held += size
            self._shrink(self._peak * 5 // 4)
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def clear(self) -> None:
        with self._lock:
            self._collect()
            self._shrink(0)
            self._peak = self._used

    def _collect(self) -> None:
        while self.returned:
            block = self.returned.popleft()
            self._used -= len(block)
            self._idle.setdefault(len(block), []).append(block)

    def _shrink(self, budget: int) -> None:
        for blocks in self._idle.values():
            while blocks and self._held > budget:
                self._held -= len(blocks.pop())


_pool = _Pool()


class _Loan(np.ndarray):
    """Lives as long as the tensor's storage."""

    block: mmap.mmap

    def __del__(self, returned: collections.deque[mmap.mmap] = _pool.returned) -> None:
        returned.append(self.block)


def pooled(shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `torch.empty_strided`."""
    size = (1 + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))) * dtype.itemsize
    if size < LEAST_BYTES or 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    block = _pool.take(size)
    loan = _Loan(size, np.uint8, block)
    loan.block = block
    storage = torch.from_numpy(loan).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def empty_cache() -> None:
    """Gives the system the CPU memory that Kiln keeps for the next training step."""
    _pool.clear()
