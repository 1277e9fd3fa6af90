"""Finds the freed arguments of a CUDA graph's launches. A graph holds their addresses, not the tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.launch_context import LaunchContext, attach_context
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.streams.footprints import LaunchUse


@dataclass
class _CapturedStorage:
    storage: ref[torch.UntypedStorage]
    address: int
    uses: dict[object, tuple[LaunchInfo, int, LaunchContext | None]] = field(default_factory=dict)
    """The first launch of each kernel that takes the storage at each position."""

    def is_freed(self) -> bool:
        return (storage := self.storage()) is None or storage.data_ptr() != self.address

    def iter_findings(self, replay: int) -> Iterator[Finding]:
        for launch_info, position, context in self.uses.values():
            kernel_info = launch_info.kernel_info
            sites = tuple(site for site in kernel_info.sites if position in site.origins)
            footprints = LaunchUse(launch_info, position, sites).get_footprints()
            if footprint := min(footprints, key=lambda each: each.action is AccessKind.LOAD, default=None):
                name = launch_info.parameter_names[position]
                message = f"a CUDA graph accesses {name}, which was freed after the capture: keep a reference to it"
                finding = Finding(
                    Kind.OUT_OF_BOUNDS, Severity.ERROR, kernel_info.kernel.name, message, (footprint.access,)
                )
                yield attach_context(finding, context and context.with_replay(replay))


class GraphArguments:
    def __init__(self) -> None:
        self._storages: dict[int, _CapturedStorage] = {}  # Keyed by the id of the weak reference.
        self._has_pool_storages = True

    def record_launch(self, launch_info: LaunchInfo, context: LaunchContext | None, arguments: Sequence[Any]) -> None:
        for position in launch_info.kernel_info.accessed_arguments:
            # A storage that cannot be resized is a view of memory that something else owns.
            tensor = get_base_tensor(arguments[position])
            if tensor is not None and (storage := tensor.untyped_storage()).resizable() and storage.nbytes():
                captured = _CapturedStorage(ref(storage), storage.data_ptr())
                captured = self._storages.setdefault(id(captured.storage), captured)
                captured.uses.setdefault((launch_info.kernel_info, position), (launch_info, position, context))

    def find_freed(self, replay: int, list_pool_ranges: Callable[[], list[range]]) -> Iterator[Finding]:
        """Yield a finding for each freed argument, unless it is in a graph's memory pool, which stays reserved."""
        if self._has_pool_storages and any(each.is_freed() for each in self._storages.values()):
            self._has_pool_storages, ranges = False, list_pool_ranges()
            self._storages = {
                key: each for key, each in self._storages.items() if not any(each.address in span for span in ranges)
            }
        for captured in self._storages.values():
            if captured.is_freed():
                yield from captured.iter_findings(replay)
