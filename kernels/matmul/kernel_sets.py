"""Limits the number of kernels that one weight needs for all values of M, because each takes seconds to compile."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tritonkit.kernels.matmul.config import (
    Config,
    Problem,
    get_capacity,
    get_operand_layouts,
    resolve_planes,
    splits_left_operand,
)

MAX_KERNEL_COUNT = 6
_NORM_ORDER = 8  # A high order weights the largest slowdowns most.
_UNSUPPORTED_SLOWDOWN = 100


class KernelId(NamedTuple):
    """Identifies a compiled kernel among those of one weight."""

    role: Literal["matmul", "packing", "reduction", "repair"]
    parameters: tuple[Hashable, ...] = ()


KernelSet = frozenset[KernelId]


def identify_kernels(problem: Problem, config: Config) -> KernelSet:
    """Return the kernels that `config` can launch. The width, `splits` and `defer` are launch arguments."""
    problem = resolve_planes(problem, config.family)
    left, right = get_operand_layouts(problem, config)
    tile = config.rows, get_capacity(problem, config), config.depth, splits_left_operand(problem, config)
    kernels = [
        KernelId("matmul", (config.family, *tile, config.swap, config.multicast, left.k_major, right.k_major)),
        KernelId("reduction"),
    ]
    if config.pack_a or config.pack_b:
        kernels.append(KernelId("packing", (config.pack_a, config.pack_b)))
    if problem.plane_count > 1:
        kernels.append(KernelId("repair"))
    return frozenset(kernels)


def select_kernel_set(times: Sequence[Mapping[KernelSet, float]]) -> KernelSet:
    """Return at most `MAX_KERNEL_COUNT` kernels that are close to the fastest on every sample problem.

    Each element of `times` maps the kernels of a sample's configurations to their shortest time. The search adds the
    best kernels until none fit, and then tries to replace each kernel in turn until that gains nothing.
    """
    groups = list(dict.fromkeys(group for sample in times for group in sample))
    table = np.array([[sample.get(group, np.inf) for sample in times] for group in groups])
    penalties = np.minimum(table / table.min(0), _UNSUPPORTED_SLOWDOWN) ** _NORM_ORDER

    def compute_penalty(kernels: KernelSet) -> float:
        return float(penalties[[group <= kernels for group in groups]].min(0).sum())

    def fill_set(kernels: KernelSet) -> KernelSet:
        while larger := [
            kernels | group for group in groups if len(kernels) < len(kernels | group) <= MAX_KERNEL_COUNT
        ]:
            kernels = min(larger, key=compute_penalty)
        return kernels

    best = fill_set(frozenset())
    while True:
        used = [group for group in groups if group <= best]
        remainders = (frozenset().union(*(group for group in used if group != removed)) for removed in used)
        if compute_penalty(candidate := min(map(fill_set, remainders), key=compute_penalty)) >= compute_penalty(best):
            return best
        best = candidate
