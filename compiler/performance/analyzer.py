"""Chooses which launches of each kernel to analyze, and attributes the others to those."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.performance.advice.ranking import WeightedWorkload
from tritonkit.compiler.performance.kernel_model import KernelModel
from tritonkit.compiler.performance.sampling import get_slice
from tritonkit.compiler.performance.workload import Workload, measure_workload

ALWAYS_ANALYZED_COUNT = 8
_get_model = cache_per_kernel(KernelModel)


@dataclass(eq=False)
class LaunchGroup:
    """An analyzed launch, and the launches that it stands for."""

    workload: Workload
    program_count: int
    launch_count: int = 0
    eager_count: int = 0
    total_program_count: int = 0

    def add_launches(self, program_count: int, launch_count: int = 1, *, is_eager: bool) -> None:
        self.launch_count += launch_count
        self.eager_count += launch_count * is_eager
        self.total_program_count += launch_count * program_count


class KernelAnalyzer:
    """The analyzed launches of one compiled kernel.

    A launch is analyzed if it may differ from the earlier ones: in its grid, its integers, or the data that its
    addresses depend on. After `ALWAYS_ANALYZED_COUNT` such launches, only those whose ordinal is a power of two are,
    and the first in each power-of-two range of grid sizes. So the cost is logarithmic in the number of launches.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._model = _get_model(kernel, target)
        parameters = kernel.module.kernel.get_body().args
        self._integer_indices = [index for index, value in enumerate(parameters) if value.type.kind is Kind.INT]
        self.reads_memory = get_slice(kernel, records_accesses=True).reads_memory
        self._groups: list[LaunchGroup] = []
        self._groups_by_key: dict[Hashable, LaunchGroup] = {}
        self._groups_by_magnitude: dict[int, LaunchGroup] = {}
        self._novel_count = 0

    def select_group(self, launch: Launch, *, can_read_memory: bool = True) -> LaunchGroup | None:
        """Return the group of `launch`, which must not have run yet, and analyze it if necessary.

        Return None if that needs its tensors, `can_read_memory` is false and no other launch was analyzed.
        """
        arguments = launch.kernel.signature.flatten_arguments(launch.args)
        key = (launch.grid, *[arguments[index] for index in self._integer_indices])
        if (group := self._groups_by_key.get(key)) and not self.reads_memory:
            return group
        program_count = launch.program_count
        group = group or self._groups_by_magnitude.get(program_count.bit_length())
        if self.reads_memory and not can_read_memory:
            nearest = min(
                self._groups, key=lambda other: abs(math.log(other.program_count / program_count)), default=None
            )
            return group or nearest
        self._novel_count += 1
        if not group or self._novel_count <= ALWAYS_ANALYZED_COUNT or self._novel_count.bit_count() == 1:
            group = LaunchGroup(measure_workload(self._model, launch), program_count)
            self._groups.append(group)
            self._groups_by_key[key] = self._groups_by_magnitude[program_count.bit_length()] = group
        return group

    def get_workloads(self) -> list[WeightedWorkload]:
        return [
            WeightedWorkload(
                group.workload, group.launch_count, group.total_program_count / group.program_count, group.eager_count
            )
            for group in self._groups
            if group.launch_count
        ]
