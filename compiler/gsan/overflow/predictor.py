"""Chooses the launches from which overflows are predicted. A prediction walks the IR, so it is made at a flush."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.compat.launch_context import LaunchContext, attach_context
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.diagnostics import Diagnoser
from tritonkit.compiler.gsan.launch_info import LaunchInfo

_MAX_GRIDS = 8  # Distinct grids analyzed per kernel. A grid with a single row yields no prediction.


@dataclass
class _KernelState:
    grids: set[Grid] = field(default_factory=set)
    largest_bytes: int = 0  # A launch whose tensors have over twice this size is also analyzed.
    growth_factors: dict[object, float] = field(default_factory=dict)  # The minimum per `Finding.identity`.


class OverflowPredictor:
    def __init__(self, publish: Callable[[Finding | UncheckedItem], None]) -> None:
        self._publish = publish
        self._states: dict[Kernel, _KernelState] = collections.defaultdict(_KernelState)
        self._pending_launches: collections.deque[tuple[LaunchInfo, LaunchContext | None]] = collections.deque()

    def record_launch(self, launch_info: LaunchInfo, context: LaunchContext | None, tensor_bytes: int) -> None:
        state = self._states[launch_info.kernel_info.kernel]
        is_new_grid = len(state.grids) < _MAX_GRIDS and launch_info.grid not in state.grids
        if is_new_grid or tensor_bytes > 2 * state.largest_bytes:
            state.grids.add(launch_info.grid)
            state.largest_bytes = max(state.largest_bytes, tensor_bytes)
            self._pending_launches.append((launch_info, context))

    def flush(self) -> None:
        """Publish each predicted overflow that is new, or has a smaller growth factor than the one published."""
        while self._pending_launches:
            launch_info, context = self._pending_launches.popleft()
            try:
                self._predict_overflows(launch_info, context)
            except Exception as error:
                self._publish(launch_info.build_unchecked_item(describe_error(error)))

    def _predict_overflows(self, launch_info: LaunchInfo, context: LaunchContext | None) -> None:
        growth_factors = self._states[launch_info.kernel_info.kernel].growth_factors
        for finding in Diagnoser(launch_info).predict_overflows():
            assert finding.growth_factor
            if finding.growth_factor < (min_growth_factor := growth_factors.get(finding.identity, math.inf)):
                growth_factors[finding.identity] = finding.growth_factor
                self._publish(attach_context(replace(finding, count=int(min_growth_factor == math.inf)), context))
