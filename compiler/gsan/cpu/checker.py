"""GSan's CPU backend: checks launches by running them in the executor."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.errors import KernelFailed, UnsupportedKernel
from tritonkit.compiler.executor.executor import Deadlock, create_memory, execute_launch
from tritonkit.compiler.executor.ops.memory import AssertionFailed
from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.gsan.checks.values.used_elements import discards_elements
from tritonkit.compiler.gsan.cpu.batch_observer import try_batched_check
from tritonkit.compiler.gsan.cpu.instrument import has_barrier_clocks, instrument_for_cpu
from tritonkit.compiler.gsan.cpu.observer import ShadowObserver
from tritonkit.compiler.gsan.cpu.ordering_tracker import OrderingTracker
from tritonkit.compiler.gsan.diagnostics import Diagnoser
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.listener import listeners
from tritonkit.compiler.gsan.violations import ViolationKind
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.runtime.hooks.cuda_graphs import CapturedGraph


class CpuChecker:
    def __init__(self, publish: Callable[[Finding | UncheckedItem], None]) -> None:
        self._publish = publish
        self._kernels_with_conflicts = weakref.WeakSet[KernelInfo]()  # Their check without barriers has failed.

    def launch(
        self,
        launch: Launch,
        launch_info: LaunchInfo,
        arguments: Sequence[Any],
        before_launch: Callable[[], None] | None,
    ) -> None:
        """Run and check `launch`. Raise if it cannot finish, so that the caller does not use invalid outputs."""
        for listener in listeners:
            listener.on_cpu_launch(launch, launch_info)
        if before_launch:
            before_launch()
        try:
            self._run_launch(launch, launch_info, arguments)
        except (Deadlock, AssertionFailed):
            raise
        except (UnsupportedKernel, KernelFailed) as error:
            self._publish(UncheckedItem(launch.kernel.name, str(error)))
            raise

    def _should_ignore_barriers(self, launch_info: LaunchInfo) -> bool:
        """Return whether to try a check without barriers first.

        Finding a kernel's implicit barriers takes as long as compiling it, and most kernels have no race without them.
        """
        kernel_info = launch_info.kernel_info
        is_candidate = not kernel_info.sync_sites and kernel_info not in self._kernels_with_conflicts
        return is_candidate and has_barrier_clocks(kernel_info, launch_info.alias_groups)

    def _run_launch(self, launch: Launch, launch_info: LaunchInfo, arguments: Sequence[Any]) -> None:
        memory = create_memory(arguments, include_live_tensors=launch_info.kernel_info.has_unknown_provenance)
        checked_sites = launch_info.widened_sites, launch_info.alignment_sites, launch_info.checked_ops
        kernel_info = launch_info.kernel_info
        discarding_sites = tuple(index for index in launch_info.poison_sites if discards_elements(kernel_info, index))
        instrumentation = kernel_info, launch_info.alias_groups, *checked_sites, discarding_sites
        for unchecked_item in launch_info.unchecked_items:
            self._publish(unchecked_item)
        if launch.program_count and self._should_ignore_barriers(launch_info):
            module, site_ops = instrument_for_cpu(*instrumentation, ignore_barriers=True)
            if try_batched_check(launch, launch_info, arguments, memory, module, site_ops):
                return
            self._kernels_with_conflicts.add(kernel_info)
        module, site_ops = instrument_for_cpu(*instrumentation)
        if launch.program_count and try_batched_check(launch, launch_info, arguments, memory, module, site_ops):
            return
        observer = ShadowObserver(launch_info, memory, site_ops)
        observer.listener = tracker = OrderingTracker(launch_info, memory, observer)
        try:
            execute_launch(launch, arguments, memory, observer, module)
        except Deadlock as deadlock:
            self._publish(_create_deadlock_finding(launch.kernel, module, deadlock))
            raise
        finally:
            observer.listener = None  # Breaks a reference cycle, which would keep the tensors alive.
            if any(
                violation.kind in (ViolationKind.OUTSIDE_VIEW, ViolationKind.CONDITION)
                for violation in observer.get_violations()
            ):
                launch_info = launch_info.with_private_padding(launch_info.find_padded_outputs(), arguments, set())
            diagnoser, records = Diagnoser(launch_info), tracker.sync_log.get_records()
            for diagnostic in (
                *diagnoser.diagnose_violations(observer.get_violations()),
                *(diagnoser.diagnose_sync_log(records) if len(records) else ()),
            ):
                self._publish(diagnostic)

    def flush(self) -> None:
        """Do nothing: `launch` publishes all diagnostics before it returns, and retains no state."""

    close = discard_pending = flush

    def before_replay(self, graph: CapturedGraph) -> None:
        """Do nothing: an emulated graph passes each of its launches to `launch` at every replay."""

    after_replay = before_replay


def _create_deadlock_finding(kernel: Kernel, module: Module, deadlock: Deadlock) -> Finding:
    first_waiters = {wait.op: wait.program.id for wait in reversed(deadlock.waits)}
    waits = []
    for op, program in first_waiters.items():
        file, line = kernel.get_source_line(op, module) or (None, None)
        waits.append(Access(file, line, "wait", program))
    message = "every unfinished program is blocked in a wait that no program can satisfy"
    if deadlock.unstarted_count:
        resident = f"only {len({wait.program.index for wait in deadlock.waits}):,} programs can be resident"
        message = f"{resident}, and all are waiting, so the other {deadlock.unstarted_count:,} can never start"
    return Finding(Kind.DEADLOCK, Severity.ERROR, kernel.name, message, tuple(waits))
