"""Tests a proof's assumption that some loops never stop below their start, which takes the launch's intervals."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.integer.guarded_cache import GeneralCache
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis, UnreachableError
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.ir.ops import Trait


@cache_per_kernel
def _get_cache(kernel: Kernel, locations: tuple[str, ...]) -> GeneralCache[bool]:
    return GeneralCache(f"loop bounds {kernel.compiled.hash} {locations} {kernel.compiled.asm['ttgir']}")


def _prove_order(kernel: Kernel, locations: Collection[str], inputs: tuple[Any, Grid]) -> tuple[bool, tuple[()]]:
    intervals = IntervalAnalysis(Flow(kernel.module), *inputs)
    loops = [op for op in kernel.module.top.walk() if op.has_trait(Trait.FOR) and op.location in locations]
    bounds = ([intervals.get_interval(Element.from_value(value)) for value in loop.operands[:2]] for loop in loops)
    has_all_loops = {loop.location for loop in loops} == set(locations)
    try:
        return has_all_loops and all(start[1] <= stop[0] for start, stop in bounds), ()
    except UnreachableError:
        return False, ()


def are_bounds_ordered(kernel: Kernel, locations: Sequence[str], arguments: Sequence[Any], grid: Grid) -> bool:
    """Return True only if no loop at one of `locations` has a stop below its start, in a launch with `arguments`."""
    integers = tuple(argument if isinstance(argument, int) else None for argument in arguments)
    prove = functools.partial(_prove_order, kernel, locations)
    return _get_cache(kernel, tuple(locations)).get((integers, grid), prove)[0]
