"""ConSan's entry point: checks a launch before it runs, identically with and without a GPU.

A kernel is proved once, and a launch then only evaluates the proof's guard. A launch that the proof does not cover is
replayed on the host. The kernel needs no instrumentation, and a launch that would hang or trap is never started.
"""

from __future__ import annotations

import enum
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.consan.event_lowering import has_events
from tritonkit.compiler.consan.global_memory.boxes import BoxGuards, compile_box_guard
from tritonkit.compiler.consan.global_memory.races import GlobalRaceChecker
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.consan.proof.guards import Guard, compile_guard
from tritonkit.compiler.consan.proof.loop_bounds import are_bounds_ordered
from tritonkit.compiler.consan.proof_results import (
    ArgumentPairs,
    ProofResult,
    StoredProofResult,
    compute_proof_result,
    identify_op,
    prove_shared_memory,
)
from tritonkit.compiler.consan.replay_checker import CheckResult, ReplayChecker, build_unchecked_item
from tritonkit.compiler.errors import KernelFailed, UnsupportedKernel, describe_error
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.runtime.tensor_extents import find_overlapping_pairs, get_tensor_extent

_MAX_CONFIGURATIONS = 64  # The most proofs for one kernel.


def _are_disjoint(pairs: ArgumentPairs, arguments: Sequence[Any]) -> bool:
    """Return whether both arguments of each of `pairs` are tensors, and do not overlap."""
    for first_index, second_index in pairs:
        first, second = get_base_tensor(arguments[first_index]), get_base_tensor(arguments[second_index])
        if first is None or second is None:
            return False
        low, high = (first, second) if first.data_ptr() < second.data_ptr() else (second, first)
        if low.data_ptr() + low.untyped_storage().nbytes() > high.data_ptr() and find_overlapping_pairs(
            {0: get_tensor_extent(low), 1: get_tensor_extent(high)}
        ):
            return False
    return True


class _RaceCheck(enum.Enum):
    NONE = enum.auto()
    MEMORY_GUARD = enum.auto()
    ADDRESSES = enum.auto()


class KernelChecker:
    """One kernel's proof, and the replays that are built for the first launch that the proof does not cover."""

    def __init__(self, kernel: Kernel, options: Options, stored_proof_result: StoredProofResult | None) -> None:
        self._kernel, self._options = kernel, options
        self.proof_result = ProofResult("proofs are off", conflicting_pairs=None)
        if stored_proof_result:
            self.proof_result = stored_proof_result.get_or_compute(self._compute_proof_result)
        self._guard = compile_guard(self.proof_result.guard)
        self._configuration_proofs: dict[tuple[int, ...], tuple[ProofResult, Guard]] = {}
        self._has_unproved_configuration = False
        self._box_guards = BoxGuards(*self.proof_result.box_guards or ())
        self._compile_box_guard = functools.cache(compile_box_guard)
        self.covers_all_launches = self.proof_result.covers_all_launches
        self.sufficient_guard = self._guard if self.proof_result._replace(guard="").covers_all_launches else None
        """The guard, if a launch that passes it needs no other check."""

    def _compute_proof_result(self) -> ProofResult:
        if not has_events(self._kernel.module):
            return ProofResult()
        return compute_proof_result(self._kernel, self._replay_checker.sliced_kernel)

    @functools.cached_property
    def _replay_checker(self) -> ReplayChecker:
        return ReplayChecker(self._kernel, self._options)

    @functools.cached_property
    def _global_race_checker(self) -> GlobalRaceChecker:
        return GlobalRaceChecker(self._kernel)

    def _get_configuration_proof(self, arguments: Sequence[Any]) -> tuple[ProofResult, Guard]:
        """Return the proof for the configuration parameters in `arguments` with its guard, or else the general one.

        Proving stops at the first failure, because the cause is probably not in those parameters.
        """
        constants = {index: arguments[index] for index in self.proof_result.configuration_indices}
        proofs, key = self._configuration_proofs, tuple(constants.values())
        if key not in proofs and len(proofs) < _MAX_CONFIGURATIONS and not self._has_unproved_configuration:
            result = StoredProofResult(self._kernel, constants).get_or_compute(
                lambda: prove_shared_memory(self._kernel, self._replay_checker.sliced_kernel, constants)
            )
            # GSan tests only the assumed ops of the general proof.
            if result.proof_failure or result.assumed_ops:
                self._has_unproved_configuration = True
            else:
                proofs[key] = result, compile_guard(result.guard)
        return proofs.get(key) or (self.proof_result, self._guard)

    def is_proved(self, launch: Launch, arguments: Sequence[Any]) -> bool:
        """Return whether a proof covers the shared memory and barriers of `launch`."""
        result, guard = self.proof_result, self._guard
        if result.configuration_indices:
            result, guard = self._get_configuration_proof(arguments)
        return (
            not result.proof_failure
            and guard(arguments, launch.grid)
            and _are_disjoint(result.guarded_pairs, arguments)
            and (
                not result.ordered_loops
                or are_bounds_ordered(self._kernel, result.ordered_loops, arguments, launch.grid)
            )
        )

    def _select_race_check(self, launch: Launch, arguments: Sequence[Any], uses_probes: bool) -> _RaceCheck:
        """Return the cheapest check that may exclude races in global memory inside the programs of `launch`."""
        pairs, guards = self.proof_result.conflicting_pairs, self._box_guards
        if pairs is None or not _are_disjoint(pairs, arguments):
            return _RaceCheck.ADDRESSES
        if uses_probes and self.proof_result.probed_stores:
            return _RaceCheck.NONE
        if not self.proof_result.box_guards or self._compile_box_guard(guards.scalar_guard)(arguments, launch.grid):
            return _RaceCheck.NONE
        is_usable = guards.memory_guard and _are_disjoint(guards.memory_pairs, arguments)
        return _RaceCheck.MEMORY_GUARD if is_usable else _RaceCheck.ADDRESSES

    def needs_device_memory(self, launch: Launch, arguments: Sequence[Any], uses_probes: bool) -> bool:
        race_check = self._select_race_check(launch, arguments, uses_probes)
        if race_check is _RaceCheck.MEMORY_GUARD or (
            race_check is _RaceCheck.ADDRESSES and self._global_race_checker.reads_memory(launch, arguments)
        ):
            return True
        return not self.is_proved(launch, arguments) and self._replay_checker.classifier.reads_memory

    def check_launch(self, launch: Launch, arguments: Sequence[Any], uses_probes: bool = False) -> CheckResult:
        diagnostics: list[Finding | UncheckedItem] = []
        if not self.is_proved(launch, arguments):
            diagnostics, is_fatal = self._replay_checker.check_shared_memory(arguments, launch.grid)
            # If this replay stopped early, the global memory replay would stop at the same event.
            if is_fatal or any(isinstance(diagnostic, UncheckedItem) for diagnostic in diagnostics):
                return diagnostics, is_fatal
        race_check = self._select_race_check(launch, arguments, uses_probes)
        if race_check is _RaceCheck.NONE or (
            race_check is _RaceCheck.MEMORY_GUARD
            and self._compile_box_guard(self._box_guards.memory_guard)(arguments, launch.grid)
        ):
            return diagnostics, False
        return diagnostics + self._global_race_checker.check_launch(launch, arguments), False


def _build_checker(
    future: Future[KernelChecker], kernel: Kernel, options: Options, stored_proof_result: StoredProofResult | None
) -> None:
    try:
        future.set_result(KernelChecker(kernel, options, stored_proof_result))
    except Exception as error:
        future.set_exception(error)


@cache_per_kernel
def _start_checker(kernel: Kernel, options: Options) -> Future[KernelChecker] | None:
    """Return the future of the checker of `kernel`, or None if the kernel needs none.

    Without a stored result, the checker is built on a background thread. Much of that work is in Triton's passes,
    which release the GIL, so another tool can compile its variant concurrently.
    """
    future: Future[KernelChecker] = Future()
    stored_proof_result = StoredProofResult(kernel) if options.prove_kernels else None
    try:
        if not (stored_proof_result and stored_proof_result.exists()) and has_events(kernel.module):
            # A thread pool would reject work during interpreter shutdown.
            threading.Thread(target=_build_checker, args=(future, kernel, options, stored_proof_result)).start()
            return future
    except UnsupportedKernel:  # The tool that runs the launch reports this error.
        return None
    if not stored_proof_result:
        return None
    _build_checker(future, kernel, options, stored_proof_result)
    return future


def get_checker_future(kernel: Kernel, options: Options) -> Future[KernelChecker] | None:
    """Return the future of the checker of `kernel`, or None if it is already known that no launch needs a check."""
    future = _start_checker(kernel, options)
    is_covered = future and future.done() and not future.exception() and future.result().covers_all_launches
    return None if is_covered else future


@cache_per_kernel
def find_assumed_ops(kernel: Kernel, options: Options) -> list[Op]:
    """Return the ops of `kernel.module` that GSan must test. This waits for the proof.

    They are the arithmetic that the proof assumes not to overflow, and the `probed_stores`.
    """
    if not (future := _start_checker(kernel, options)) or future.exception():
        return []
    result = future.result().proof_result
    return [
        op
        for index, op in enumerate(kernel.module.top.walk() if result.assumed_ops or result.probed_stores else ())
        if index in result.probed_stores or (len(op.results) == 1 and identify_op(op) in result.assumed_ops)
    ]


def has_probed_stores(checker_future: Future[KernelChecker]) -> bool:
    return not checker_future.exception() and bool(checker_future.result().proof_result.probed_stores)


def needs_device_memory(
    launch: Launch, checker_future: Future[KernelChecker] | None, *, uses_probes: bool = False
) -> bool:
    """Return whether `check_launch` reads the contents of tensors, which waits for the device.

    Otherwise its result depends only on the grid, the scalar arguments and the tensors' addresses, so it also holds
    for every replay of a CUDA graph that captures `launch`.
    """
    if not checker_future or not launch.program_count:
        return False
    try:
        return checker_future.result().needs_device_memory(
            launch, launch.kernel.signature.flatten_arguments(launch.args), uses_probes
        )
    except Exception as error:  # `check_launch` reports it.
        error.__traceback__ = None
        return False


def check_launch(
    launch: Launch,
    checker_future: Future[KernelChecker] | None,
    publish: Callable[[Finding | UncheckedItem], None],
    *,
    uses_probes: bool = False,
) -> None:
    """Pass each diagnostic of `launch` to `publish`. Raise `KernelFailed` if the launch would hang or trap.

    With `uses_probes`, the kernel's `probed_stores` are left to GSan's probes on the device.
    """
    if not checker_future or not launch.program_count:
        return
    try:
        checker = checker_future.result()
        if checker.covers_all_launches:
            return
        arguments = launch.kernel.signature.flatten_arguments(launch.args)
        if checker.sufficient_guard and checker.sufficient_guard(arguments, launch.grid):
            return
        diagnostics, is_fatal = checker.check_launch(launch, arguments, uses_probes)
    except Exception as error:
        error.__traceback__ = None  # The future caches the exception, which would accumulate every launch's frames.
        publish(build_unchecked_item(launch.kernel, describe_error(error)))
        return
    for diagnostic in diagnostics:
        publish(diagnostic)
    if is_fatal:
        raise KernelFailed(f"{launch.kernel.name} was not launched, because it would hang or fault")
