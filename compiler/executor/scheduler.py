"""A cooperative scheduler for programs and warp partitions. Each is a coroutine that runs until it ends or yields."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.executor.machine import Machine, Program
from tritonkit.compiler.ir.nodes import Op

_INITIAL_WINDOW = 4096  # Limits resident coroutines, to bound memory use. It doubles when all of them are blocked.
_MAX_YIELDING_ACQUIRES = 16  # Per address. If every acquire yielded, a lock would cost time quadratic in its users.


class Wait(NamedTuple):
    """A program and the op at which it is blocked."""

    program: Program
    op: Op


Coroutine = Generator[list[Wait], None, Any]
"""Yields the waits that block it, or an empty list if it yields while still runnable."""


def interleave_coroutines(
    machine: Machine, coroutines: Iterable[Coroutine], can_start: Callable[[int], bool] = lambda _: True
) -> Coroutine:
    """Run `coroutines` round-robin until all finish. After a round without progress, yield the waits of all of them.

    `can_start(count)` returns whether another coroutine may start while `count` are resident.
    """
    unstarted, resident, window = iter(coroutines), list[Coroutine](), _INITIAL_WINDOW
    while True:
        change_count, runnable, resident = machine.change_count, iter(resident), []
        wait_lists: list[list[Wait]] = []
        while coroutine := next(runnable, None) or (
            next(unstarted, None) if len(resident) < window and can_start(len(resident)) else None
        ):
            if (waits := next(coroutine, None)) is not None:
                resident.append(coroutine)
                wait_lists.append(waits)
        if not resident:
            return
        is_blocked = all(wait_lists) and machine.change_count == change_count
        if is_blocked and len(resident) >= window:
            window, is_blocked = window * 2, False
        yield [wait for waits in wait_lists for wait in waits] if is_blocked else []


def run_to_completion(coroutine: Coroutine) -> Any:
    """Run `coroutine` alone and return its result. For calls from a combine region, which cannot block."""
    try:
        while True:
            next(coroutine)
    except StopIteration as stop:
        return stop.value


def yield_after_acquire(program: Program, pointer: Any) -> Coroutine:
    """Yield so that other programs can access the address `pointer`. Otherwise no lock would ever be contended."""
    address, counts = np.asarray(pointer).item(0), program.machine.acquire_counts
    counts[address] += 1
    if counts[address] <= _MAX_YIELDING_ACQUIRES:
        yield []


class SpinDetector:
    """Detects, with Brent's cycle detection, that one execution of a polling loop has returned to an earlier state.

    The loop then repeats forever, unless another coroutine changes the memory that it polls.
    """

    def __init__(self, program: Program, poll_op: Op, *variables: Any) -> None:
        self._machine, self._waits = program.machine, [Wait(program, poll_op)]
        self._restart(variables)

    def _restart(self, variables: Iterable[Any]) -> None:
        self._change_count, self._checkpoint = self._machine.change_count, _snapshot_values(variables)
        self._iteration_count: float = 0

    def get_waits(self, *variables: Any) -> list[Wait]:
        """Return the loop's wait if it is in a cycle, or else an empty list. Call this after each iteration."""
        if self._machine.change_count != self._change_count:
            self._restart(variables)
        elif self._iteration_count == math.inf or (state := _snapshot_values(variables)) == self._checkpoint:
            self._iteration_count = math.inf
            return self._waits
        else:
            self._iteration_count += 1
            if math.log2(self._iteration_count).is_integer():
                self._checkpoint = state
        return []


def _snapshot_values(variables: Iterable[Any]) -> list[Any]:
    return [value.tobytes() if hasattr(value, "tobytes") else value for value in variables]
