"""Saves each launch that produces a new finding."""

import contextlib
import itertools
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.records import Finding, Kind
from tritonkit.compiler.gsan.launch_values import read_launch_values
from tritonkit.compiler.runtime.launch_snapshot import LaunchSnapshot
from tritonkit.tools.checker.output import print_diagnostic


class LaunchSaver:
    def __init__(self, output_directory: str) -> None:
        self._output_directory = Path(output_directory)
        self._seen_findings: set[object] = set()
        try:
            self._output_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TritonkitError(
                f"cannot save launches in {output_directory!r} ({error.strerror}): choose another directory"
            ) from None

    def record_finding(self, finding: Finding) -> None:
        """Record `finding`, unless it involves other work too, or is a prediction, which needs no inputs."""
        if finding.kind not in (Kind.STREAM_RACE, Kind.SAVED_TENSOR_OVERWRITE) and not finding.is_prediction:
            self._seen_findings.add(finding.identity)

    @contextlib.contextmanager
    def save_on_new_finding(self, launch: Launch, flush_diagnostics: Callable[[], None]) -> Iterator[None]:
        """Snapshot the inputs of `launch`, and save them if the block produces a new finding."""
        previous_count, arguments = len(self._seen_findings), launch.kernel.signature.flatten_arguments(launch.args)
        snapshot: LaunchSnapshot | str = "it dereferences pointers to memory outside its arguments"
        if not read_launch_values(launch, arguments)[0].has_unknown_provenance:
            try:
                snapshot = LaunchSnapshot(launch, arguments)
            except torch.OutOfMemoryError:
                snapshot = "there is not enough GPU memory to copy its inputs"
        try:
            yield
        finally:
            flush_diagnostics()
            if len(self._seen_findings) > previous_count:
                print_diagnostic(f"tritonkit: {self._write_snapshot(launch.kernel.name, snapshot)}")

    def _write_snapshot(self, kernel_name: str, snapshot: LaunchSnapshot | str) -> str:
        """Write `snapshot` to a new file and return a status message. A `str` says why there is no snapshot."""
        for index in itertools.count(1):
            if isinstance(snapshot, str):
                break
            try:
                snapshot.write(path := self._output_directory / f"{kernel_name}-{index}.npz")
                return (
                    f"saved a launch of {kernel_name}: check it again with `tritonkit replay {shlex.quote(str(path))}`"
                )
            except FileExistsError:
                continue
            except (OSError, RuntimeError) as error:
                path.unlink(missing_ok=True)
                snapshot = str(error).splitlines()[0]
        return f"a launch of {kernel_name} was not saved: {snapshot}"
