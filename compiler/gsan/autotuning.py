"""Compares the outputs of an autotuning candidate with those of its repetition, and with the other candidates'."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.launch_context import attach_context
from tritonkit.compiler.errors import UnsupportedKernel, describe_error
from tritonkit.compiler.findings.records import Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.findings.text import format_count
from tritonkit.compiler.gsan import output_comparison as comparison
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_values import read_launch_values
from tritonkit.compiler.gsan.launch_writes import LaunchWrite
from tritonkit.compiler.ir import types
from tritonkit.compiler.runtime.hooks.autotuner import Candidate
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tensor_extents import Extent, count_span_elements

type _OutputKey = tuple[str, Extent]  # The parameter name and the memory of an argument that a candidate writes.


@dataclass
class _Output:
    write: LaunchWrite
    element_type: types.Type | None
    is_read: bool  # The kernel reads its memory too, through any argument.
    sample: torch.Tensor = field(init=False)  # Taken after the launch, before the autotuner restores anything.

    @property
    def is_workspace(self) -> bool:
        """Whether the kernel loads it or updates it with integer atomics, as it does a scratch buffer or a lock."""
        sites = (site for site in self.write.launch_info.kernel_info.sites if self.write.position in site.origins)
        return any(
            site.access.kind is AccessKind.LOAD or (site.is_read and site.access.element_type.kind is types.Kind.INT)
            for site in sites
        )


@dataclass
class Trial:
    """One run of a candidate. A repetition runs it again unchecked, as the second iteration of a benchmark would."""

    check: TuningCheck
    candidate: Candidate
    is_repetition: bool = False
    outputs: dict[_OutputKey, _Output] = field(default_factory=dict)
    float_inputs: list[tuple[torch.UntypedStorage, Extent, types.Type]] = field(default_factory=list)

    def get_input_magnitude(self) -> float:
        """Return the largest finite magnitude among the floats that the launch only reads."""
        inputs = (comparison.decode_values(comparison.view_elements(*each[:2]), each[2]) for each in self.float_inputs)
        return max((float(values.abs().nan_to_num(0, 0).max()) for values in inputs), default=0)


class _ThreadState(threading.local):
    trial: Trial | None = None


trial_state = _ThreadState()


def get_trial(launch: Launch) -> Trial | None:
    """Return this thread's trial if `launch` is its kernel. The autotuner's hooks may launch others."""
    return trial if (trial := trial_state.trial) and trial.candidate.is_kernel_of(launch) else None


def may_read_own_writes(launch: Launch) -> bool:
    """Return whether `launch` reads a storage that it writes. If not, repeating it cannot change its result."""
    try:
        kernel_info, _, storages = read_launch_values(launch, launch.kernel.signature.flatten_arguments(launch.args))
    except UnsupportedKernel:
        return True
    written_addresses, read_addresses = (
        {storage.data_ptr() for position, storage in storages.items() if position in positions}
        for positions in (kernel_info.writing_sites, kernel_info.read_arguments)
    )
    return not written_addresses.isdisjoint(read_addresses)


@contextlib.contextmanager
def _activate_trial(trial: Trial) -> Iterator[None]:
    outer_trial, trial_state.trial = trial_state.trial, trial
    try:
        yield
    finally:
        trial_state.trial = outer_trial


def _describe_configs(*candidates: Candidate) -> list[str]:
    """Return the options in which each of two candidates differs from the other."""
    first, second = (candidate.options for candidate in candidates)
    names = [name for name in first | second if first.get(name) != second.get(name)] or list(first)
    return [", ".join(f"{name}={options.get(name)}" for name in names) for options in (first, second)]


def _is_whole(extent: Extent) -> bool:
    """Return whether `extent` is not empty, and its storage has not shrunk."""
    return 0 < extent.end - extent.start == count_span_elements(extent.shape, extent.strides) * extent.itemsize


class TuningCheck:
    """The comparisons of one autotuning run. Every candidate starts from the memory that the first one found."""

    def __init__(self, kernel_name: str, publish: Callable[[Finding | UncheckedItem], None]) -> None:
        self._kernel_name, self._publish = kernel_name, publish
        self._snapshots: dict[_OutputKey, comparison.Snapshot] = {}
        self._reference: Trial | None = None  # The first trial without an error.
        self._repeated_updates: set[object] = set()  # Candidates may differ in them, as split-K's atomics do.
        self._is_finished = False

    def _finish(self) -> None:
        self._is_finished, self._reference = True, None
        self._snapshots.clear()

    def _call_unobserved[**P](self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Call `function` with its torch operations hidden from all hooks. If it fails, stop and list the kernel."""
        if self._is_finished:
            return
        try:
            with reentrancy_guard, torch._C.DisableTorchFunction():
                function(*args, **kwargs)
        except Exception as error:
            is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
            reason = "there is not enough memory to copy its outputs" if is_out_of_memory else describe_error(error)
            self._publish(UncheckedItem(self._kernel_name, f"autotuning: {reason}"))
            self._finish()

    def _restore_outputs(self) -> None:
        for snapshot in self._snapshots.values():
            snapshot.restore()

    def check_candidate(self, candidate: Candidate, run_trial: Callable[[], bool]) -> None:
        """Call `run_trial`, which runs `candidate` and returns False if that finds an error, and compare outputs."""
        self._call_unobserved(self._restore_outputs)
        with _activate_trial(trial := Trial(self, candidate)):
            is_valid = run_trial()
        if self._is_finished or not (is_valid and trial.outputs):
            return
        updates = frozenset((key, output.is_workspace) for key, output in trial.outputs.items() if output.is_read)
        if updates and updates not in self._repeated_updates:
            self._repeated_updates.add(updates)
            with _activate_trial(Trial(self, candidate, is_repetition=True, outputs=trial.outputs)):
                candidate()
        if self._reference:
            self._call_unobserved(self._compare_trials, self._reference, trial)
        elif not self._is_finished:
            self._reference = trial

    def before_launch(
        self, trial: Trial, launch: Launch, launch_info: LaunchInfo, storages: dict[int, torch.UntypedStorage]
    ) -> None:
        self._call_unobserved(self._record_arguments, trial, launch, launch_info, storages)

    def _record_arguments(
        self, trial: Trial, launch: Launch, launch_info: LaunchInfo, storages: dict[int, torch.UntypedStorage]
    ) -> None:
        kernel_info, extents = launch_info.kernel_info, launch_info.extents
        read_extents = [extents[position] for position in kernel_info.read_arguments]
        for position, extent in extents.items():
            if not _is_whole(extent):
                continue
            element_type = comparison.get_element_type(kernel_info, position, extent)
            if position in kernel_info.writing_sites:
                key = launch_info.parameter_names[position], extent
                is_read = any(other.start < extent.end and extent.start < other.end for other in read_extents)
                trial.outputs[key] = _Output(LaunchWrite(launch_info, position, launch.context), element_type, is_read)
                if key not in self._snapshots:
                    self._snapshots[key] = comparison.Snapshot(storages[position], extent)
            elif element_type and element_type.kind is types.Kind.FLOAT:
                trial.float_inputs.append((storages[position], extent, element_type))

    def after_launch(self, trial: Trial) -> None:
        def sample_outputs() -> None:
            for key, output in trial.outputs.items():
                output.sample = self._snapshots[key].sample_current()

        self._call_unobserved(sample_outputs)

    def repeat_launch(self, trial: Trial, run_plain: Callable[[], None]) -> None:
        """Call `run_plain` if the launch would read what its first run wrote, and report a result that changes."""
        carried_keys: list[_OutputKey] = []
        read_keys = (key for key, output in trial.outputs.items() if output.is_read)
        self._call_unobserved(carried_keys.extend, (key for key in read_keys if self._snapshots[key].has_changed()))
        if carried_keys:
            run_plain()
            self._call_unobserved(self._check_repetition, trial.outputs, carried_keys)

    def _check_repetition(self, outputs: dict[_OutputKey, _Output], carried_keys: list[_OutputKey]) -> None:
        write = outputs[carried_keys[0]].write
        is_exact = not comparison.has_atomics(write.launch_info.kernel_info)
        changed_keys = [
            key
            for key, output in outputs.items()
            if is_exact or key in carried_keys
            if comparison.is_changed_by_repetition(
                self._snapshots[key], output.sample, output.element_type, is_exact=is_exact
            )
        ]
        if not changed_keys:
            return
        keys = [key for key in carried_keys if key in changed_keys] or carried_keys
        names = [name for name, _ in keys]
        message = (
            f"autotuning runs this update of {', '.join(names)} many times, and each run changes the result: "
            f"pass restore_value={names} to triton.autotune, or reset_to_zero for an accumulator"
        )
        accesses = tuple(access for key in keys for access in outputs[key].write.describe_stores())
        finding = Finding(Kind.AUTOTUNE_MUTATION, Severity.ERROR, write.kernel_name, message, accesses)
        self._publish(attach_context(finding, write.context))
        self._finish()

    def _compare_trials(self, reference: Trial, trial: Trial) -> None:
        outputs = {key: output for key, output in trial.outputs.items() if key in reference.outputs}
        restored_names = trial.candidate.restored_names
        result_keys = [key for key, output in outputs.items() if key[0] in restored_names or not output.is_workspace]
        for key in result_keys or outputs:
            first, second = reference.outputs[key], outputs[key]
            kernel_infos = [output.write.launch_info.kernel_info for output in (first, second)]
            samples, type = (first.sample, second.sample), second.element_type
            mismatch = type and comparison.find_mismatch(
                self._snapshots[key], samples, type, kernel_infos, trial.get_input_magnitude
            )
            if mismatch:
                configs = _describe_configs(reference.candidate, trial.candidate)
                message = (
                    f"two configurations differ by more than rounding in "
                    f"{format_count(mismatch.element_count, 'element')}: {key[0]}{mismatch.first_index} is "
                    f"{mismatch.values[0]:.6g} with {configs[0]}, and {mismatch.values[1]:.6g} with {configs[1]}"
                )
                accesses = second.write.describe_stores()
                finding = Finding(Kind.AUTOTUNE_MISMATCH, Severity.WARNING, second.write.kernel_name, message, accesses)
                self._publish(attach_context(finding, first.write.context, second.write.context))
                self._finish()
                return
