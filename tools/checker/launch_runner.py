"""Runs a launch under GSan, and under ConSan unless its proof covers all launches of the kernel."""

import functools
from collections.abc import Callable
from weakref import WeakSet

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.consan.checker import check_launch, get_checker_future, has_probed_stores, needs_device_memory
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.cpu.checker import CpuChecker
from tritonkit.compiler.gsan.partition_overlaps import PARTITION_OVERLAP_REASON
from tritonkit.compiler.gsan.sanitizer import Sanitizer

_CAPTURED_SHARED_MEMORY_REASON = (
    "shared memory: it depends on data, which cannot be read in a CUDA graph: launch it outside the graph too"
)


class LaunchRunner:
    """Where the addresses of partitions' stores depend on data, GSan's probes test them for an overlap.

    ConSan's replay, which waits for the device, checks those of a kernel's first launch and of all after an overlap.
    """

    def __init__(self, gsan: Sanitizer, options: Options, publish: Callable[[Finding | UncheckedItem], None]) -> None:
        self._gsan, self._options, self._publish = gsan, options, publish
        self._has_probes = not isinstance(gsan.backend, CpuChecker)
        self._launched_kernels, self._overlapping_names = WeakSet[Kernel](), set[str]()
        self._is_replaying_stores = False

    def needs_consan(self, kernel: Kernel) -> bool:
        """Return False once the proof is known to cover all launches of `kernel`."""
        return get_checker_future(kernel, self._options) is not None

    def absorb_diagnostic(self, diagnostic: Finding | UncheckedItem) -> bool:
        """Record `diagnostic` if it is an overlap, and return whether a replay has checked that overlap."""
        if not (isinstance(diagnostic, UncheckedItem) and diagnostic.reason == PARTITION_OVERLAP_REASON):
            return False
        self._overlapping_names.add(diagnostic.kernel)
        return self._is_replaying_stores

    def run_launch(self, launch: Launch, *, is_captured: bool) -> None:
        if not (checker_future := get_checker_future(kernel := launch.kernel, self._options)):
            self._gsan.run_launch(launch)
            return
        is_trusted = kernel in self._launched_kernels and kernel.name not in self._overlapping_names
        uses_probes = self._has_probes and (is_captured or is_trusted)
        self._launched_kernels.add(kernel)
        run_consan = functools.partial(check_launch, launch, checker_future, self._publish, uses_probes=uses_probes)
        if is_captured and needs_device_memory(launch, checker_future, uses_probes=uses_probes):
            self._publish(UncheckedItem(kernel.name, _CAPTURED_SHARED_MEMORY_REASON))
            self._gsan.run_launch(launch)
        elif uses_probes or not has_probed_stores(checker_future):
            self._gsan.run_launch(launch, run_consan)
        else:
            self._run_with_replayed_stores(launch, run_consan)

    def _run_with_replayed_stores(self, launch: Launch, run_consan: Callable[[], None]) -> None:
        self._gsan.backend.flush()
        self._is_replaying_stores = True
        try:
            self._gsan.run_launch(launch, run_consan)
            self._gsan.backend.flush()
        finally:
            self._is_replaying_stores = False
