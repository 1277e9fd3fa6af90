"""Runs the launches of one kernel under `optimize`: requests variants, has them timed, and caches each decision."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from triton.compiler.compiler import CompiledKernel
from triton.runtime import driver

from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch, launch_compiled_kernel
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.findings.text import format_count
from tritonkit.compiler.isa.report import VariantEntry
from tritonkit.compiler.optimizer.gains import MeasuredListing
from tritonkit.compiler.optimizer.guard_codegen import LaunchGuard
from tritonkit.compiler.optimizer.options import Options, Policy
from tritonkit.compiler.optimizer.selection import KernelGuards, Selection, select_variant
from tritonkit.compiler.optimizer.timing import SpeedComparison, allow_during_capture
from tritonkit.compiler.optimizer.worker import request_selection
from tritonkit.compiler.runtime.device import get_virtual_driver
from tritonkit.compiler.runtime.native_launcher import NO_HOOKS, compile_native_launcher
from tritonkit.compiler.runtime.variants import get_device_index, load_variant

_MAX_CACHED_KEYS = 4096
_MAX_SIZE_CLASSES = 256  # For each variant. A launch in any other class runs the plain kernel.


class _TuningState(threading.local):
    is_active = False  # Whether an autotuner on this thread is timing a candidate.


tuning_state = _TuningState()


class Binary:
    """The loaded machine code of the plain kernel or of a variant."""

    def __init__(self, compiled: Any) -> None:
        self.compiled, self.launch = compiled, compile_native_launcher(compiled)
        self.launch_count = 0
        self.entry: VariantEntry | None = None
        self.comparisons: dict[tuple[int, ...], SpeedComparison] = {}  # By size class.

    def describe_outcome(self) -> str:
        """Return the range of this variant's measured speed-ups over the size classes, and how often it ran."""
        speedups = sorted(each.speedup for each in self.comparisons.values() if each.is_faster is not None)
        text = " to ".join(dict.fromkeys(f"{each:.2f}x" for each in speedups[:1] + speedups[-1:]))
        return f"{text or 'not timed'}, ran {format_count(self.launch_count, 'launch', 'launches')}"


@dataclass
class _AlignmentClass:
    evaluate_guard: LaunchGuard
    binaries: dict[int, Binary] = field(default_factory=dict)  # By the result of `evaluate_guard`.


def _is_capturing() -> bool:
    return not get_virtual_driver() and torch.cuda.is_current_stream_capturing()


def _load_selection(kernel: Kernel, selection: Selection) -> Any:
    """Return the loaded variant of `selection`, which lives as long as the plain kernel.

    Triton 3.9 unloads a kernel when it is freed, and a CUDA graph may replay a variant after its launcher is evicted.
    """
    variants = vars(kernel.compiled).setdefault("_tritonkit_variants", {})
    if selection.binary_hash not in variants:
        compiled = CompiledKernel(kernel.compiled.src, selection.binary_files, selection.binary_hash)
        with allow_during_capture():
            load_variant(kernel, compiled)
        variants.setdefault(selection.binary_hash, compiled)
    return variants[selection.binary_hash]


class KernelLauncher:
    """The binaries of `kernel`. `failure` is the reason why it gets no more variants."""

    def __init__(self, kernel: Kernel, options: Options, policy: Policy) -> None:
        self.kernel, self._options, self._policy = kernel, options, policy
        self.plain = Binary(kernel.compiled)
        self.binaries = {kernel.compiled.hash: self.plain}
        self.failure: str | None = None
        self._guards: KernelGuards | None = None
        self._compute_key: Callable[[Grid, Sequence[Any]], Any] = lambda grid, args: None
        self._alignment_classes: dict[Any, _AlignmentClass] = {}
        self._decisions: dict[Any, Binary] = {}
        self._request: Future[Selection | str] | None = None
        self._lock = threading.RLock()

    def launch_natively(self, grid: Grid, stream: int, args: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        """Run a launch that has no hooks. This is the kernel's `BoundHandler`."""
        key = self._compute_key(grid, args)
        if binary := self._decisions.get(key) or self._find_decision(grid, args, key):
            binary.launch_count += 1
            binary.launch(grid, stream, values)
        else:
            self._launch_undecided(Launch(self.kernel, grid, stream, NO_HOOKS, args))

    def launch(self, launch: Launch) -> None:
        key = self._compute_key(launch.grid, launch.args)
        if binary := self._decisions.get(key) or self._find_decision(launch.grid, launch.args, key):
            self._launch_binary(binary, launch)
        else:
            self._launch_undecided(launch)

    @property
    def is_compiling(self) -> bool:
        return bool((request := self._request) and not request.done())

    def add_to_listing(self, listing: MeasuredListing) -> None:
        """Wait for compilation, and add an entry for each binary. The first also counts the plain kernel's launches."""
        self.wait_for_compilation()
        if self.failure:
            listing.unread[self.kernel.name] = self.failure
        plain_count = 0 if self.plain.entry else self.plain.launch_count
        for binary in self.binaries.values():
            if binary.entry:
                listing.entries.append(replace(binary.entry, launch_count=binary.launch_count + plain_count))
                listing.outcomes.append("" if binary is self.plain else binary.describe_outcome())
                plain_count = 0

    def wait_for_compilation(self) -> None:
        with self._lock:
            if request := self._request:
                self._request = None
                self._add_selection(request.result())

    def _launch_binary(self, binary: Binary, launch: Launch) -> None:
        binary.launch_count += 1
        launch_compiled_kernel(binary.compiled, launch)

    def _find_variant(self, grid: Grid, args: tuple[Any, ...], key: Any) -> tuple[Binary | None, tuple[int, ...]]:
        """Return the binary that was selected for this launch's classes, if any, and its size class."""
        if not (self._guards and key):
            return None, ()
        arguments, alignment, size_class = self._guards.classify_launch(grid, args, key)
        if alignment_class := self._alignment_classes.get(alignment):
            return alignment_class.binaries.get(alignment_class.evaluate_guard(arguments, grid)), size_class
        return None, size_class

    def _find_decision(self, grid: Grid, args: tuple[Any, ...], key: Any) -> Binary | None:
        """Return the binary for a launch whose `key` is not cached, or None if compilation or timing must proceed."""
        binary, size_class = self._find_variant(grid, args, key)
        if not binary:
            return self.plain if self.failure or (self._policy.measure and self.is_compiling) else None
        if binary is not self.plain and self._policy.measure:
            comparison = binary.comparisons.get(size_class)
            if comparison.is_faster is None if comparison else len(binary.comparisons) < _MAX_SIZE_CLASSES:
                return None
            binary = binary if comparison and comparison.is_faster else self.plain
        if len(self._decisions) >= _MAX_CACHED_KEYS:
            self._decisions.clear()
        self._decisions[key] = binary
        return binary

    def _launch_undecided(self, launch: Launch) -> None:
        # Only the configuration that an autotuner selects is worth compiling again, and its times must be comparable.
        if tuning_state.is_active and any(self._policy):
            self._launch_binary(self.plain, launch)
            return
        with self._lock:
            binary, size_class, key = self._obtain_variant(launch)
            if binary is self.plain or not self._policy.measure:
                self._launch_binary(binary, launch)
                return
            comparison = binary.comparisons.setdefault(size_class, SpeedComparison())
            is_capturing = _is_capturing()
            if not (is_capturing and torch.version.hip):  # `allow_during_capture` has no effect on HIP.
                comparison.collect_results()
            is_timeable = not is_capturing and launch.stream == driver.active.get_current_stream(get_device_index())
            if comparison.is_faster is None and is_timeable:
                runs = (functools.partial(self._launch_binary, each, launch) for each in (self.plain, binary))
                comparison.run_launch(key, launch.program_count, *runs)
            else:
                self._launch_binary(binary if comparison.is_faster else self.plain, launch)

    def _obtain_variant(self, launch: Launch) -> tuple[Binary, tuple[int, ...], Any]:
        """Return the variant, size class and key of `launch`. The variant is the plain kernel until it is compiled."""
        # A graph keeps the kernel that it captures. A variant that must be timed first could not be used anyway.
        must_wait = not self._policy.background or (not self._policy.measure and _is_capturing())
        if self._request and (must_wait or self._request.done()):
            self.wait_for_compilation()
        key = self._compute_key(launch.grid, launch.args)
        if not (self._find_variant(launch.grid, launch.args, key)[0] or self._request or self.failure):
            try:
                if must_wait:
                    self._add_selection(select_variant(launch, self._options))
                else:
                    self._request = request_selection(launch, self._options)
            except Exception as error:
                self.failure = describe_error(error)
            key = self._compute_key(launch.grid, launch.args)
        binary, size_class = self._find_variant(launch.grid, launch.args, key)
        return binary or self.plain, size_class, key

    def _add_selection(self, selection: Selection | str) -> None:
        if isinstance(selection, str):
            self.failure = selection
            return
        if selection.binary_hash not in self.binaries:
            try:
                self.binaries[selection.binary_hash] = Binary(_load_selection(self.kernel, selection))
            except Exception as error:
                self.failure = describe_error(error)
                return
        binary = self.binaries[selection.binary_hash]
        binary.entry = binary.entry or selection.entry
        alignment_class = self._alignment_classes.get(selection.alignment_class)
        if not alignment_class or alignment_class.evaluate_guard.__code__ != selection.evaluate_guard.__code__:
            alignment_class = _AlignmentClass(selection.evaluate_guard)  # A bit mask is valid only for its own guard.
        alignment_class.binaries[selection.valid_mask] = binary
        self._alignment_classes[selection.alignment_class] = alignment_class
        self._guards, self._compute_key = selection.guards, selection.guards.compute_key
