"""The data types of a profile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_SLICES = 200_000
"""The limit on the total number of slices in the timelines of a profile."""

SLICE_DTYPE = np.dtype(
    [("scope", "i4"), ("sm", "i4"), ("program", "i8"), ("warp", "i4"), ("start", "i8"), ("duration", "i8")]
)
"""A slice: one call of a scope by one warp. Times are nanoseconds on the device-wide timer."""

MAX_SPANS = 20_000
"""The limit on the number of spans of one kernel."""

SPAN_DTYPE = np.dtype([("sm", "i4"), ("program", "i8"), ("start", "i8"), ("duration", "i8")])
"""A span: the lifetime of one block of a program, on the time base of the slices."""


@dataclass(frozen=True)
class ScopeProfile:
    """Totals over all sampled warps of all launches. Cycles include inner scopes and exclude the probes' cost."""

    name: str
    parent: int | None  # An index into the kernel's scopes.
    file: str | None
    line: int | None
    calls: int
    warps: int  # The number of warps that executed the scope.
    cycles: float
    share: float  # `cycles` as a fraction of the lifetime of those warps.
    least: float  # The minimum number of cycles that one warp spent in the scope during one launch.
    most: float  # The corresponding maximum.


@dataclass(frozen=True)
class KernelProfile:
    """The profile of all launches of one compiled kernel."""

    name: str
    constants: str
    configuration: str  # `constants`, `num_warps` and `num_stages`.
    hash: str  # Triton's cache key.
    launches: int
    nanoseconds: float  # From the first warp's start to the last warp's exit, summed over launches.
    every_program: int
    buffer: str
    records: int
    dropped: int
    scopes: list[ScopeProfile]
    timeline: NDArray[Any] = field(compare=False)  # The slices of the last launch, as SLICE_DTYPE.
    block_spans: NDArray[Any] = field(compare=False)  # Of the last launch, on all SMs, as SPAN_DTYPE.
    timeline_warps: tuple[int, int]  # The number of warps in `timeline`, and the number sampled in that launch.

    def scope(self, name: str) -> ScopeProfile:
        """Return the first scope called `name`."""
        for scope in self.scopes:
            if scope.name == name:
                return scope
        raise KeyError(f"{self.name} has no scope {name!r}")

    def walk_scopes(self, parent: int | None = None, depth: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the depth and the index of each scope that was executed, in preorder."""
        for index, scope in enumerate(self.scopes):
            if scope.parent == parent:
                yield from [(depth, index)] * bool(scope.calls)
                yield from self.walk_scopes(index, depth + bool(scope.calls))


def get_earliest_start(kernels: Sequence[KernelProfile]) -> int:
    """Return the start time of the first slice of `kernels`, or 0 if there is none."""
    return min((int(kernel.timeline["start"].min()) for kernel in kernels if len(kernel.timeline)), default=0)
