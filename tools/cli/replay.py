"""Checks a saved launch on the CPU and prints its variables, for `tritonkit replay`."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.kernel import Grid, Launch
from tritonkit.compiler.errors import KernelFailed, TritonkitError, UnsupportedKernel
from tritonkit.compiler.executor.variables import VariableReader, VariableValue
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import escape_control_characters
from tritonkit.compiler.gsan.uninitialized import mark_poisoned
from tritonkit.compiler.runtime.launch_snapshot import load_snapshot
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tools.checker.session import open_session
from tritonkit.tools.checker.settings import Settings


class PrintRequest(NamedTuple):
    names: Sequence[str]
    file: str
    line: int
    program: Sequence[int] | None  # None selects the first program that a finding names.


def _format_value(launch: Launch, value: VariableValue) -> str:
    """Format all elements of `value`. Pointers are element offsets from the nearest tensor argument."""
    elements, prefix = value.elements, ""
    tensors = zip(launch.kernel.get_parameter_names(launch.args), map(get_base_tensor, launch.args), strict=True)
    spans = [(name, each.data_ptr(), each.nbytes) for name, each in tensors if each is not None]
    if value.type.has_pointers and spans:
        address = int(elements.flat[0])
        name, start, _ = min(spans, key=lambda span: max(span[1] - address, address + 1 - span[1] - span[2], 0))
        elements, prefix = (elements.astype(np.int64) - start) // value.type.pointee.itemsize, f"{name} + "
    elif elements.dtype.kind not in "iub" and elements.itemsize < 4:
        elements = elements.astype(np.float32)
    return prefix + "\n" * (elements.ndim > 1) + np.array2string(elements, 120, threshold=sys.maxsize, separator=", ")


class _VariablePrinter:
    """Validates `request` when it is created, before the check takes its time."""

    def __init__(self, path: str, request: PrintRequest) -> None:
        (self._launch, self._target), self._request = load_snapshot(path), request
        self._constants = self._launch.context.build_record().scalars if self._launch.context else {}
        self._reader = VariableReader(self._launch, request.names, request.file, request.line, list(self._constants))
        indices, grid = request.program or (), self._launch.grid
        if len(indices) > len(grid) or not all(0 <= index < size for index, size in zip(indices, grid, strict=False)):
            raise TritonkitError(f"--program {','.join(map(str, indices))} is outside the grid {grid}")

    def _select_program(self, report: Report) -> Grid:
        programs = (access.program for finding in report.findings for access in finding.accesses)
        x, y, z, *_ = *(self._request.program or next(filter(None, programs), ())), 0, 0, 0
        return x, y, z

    def print_variables(self, report: Report) -> None:
        program_id, line, counter = self._select_program(report), self._request.line, itertools.count(1)

        def print_line(variables: dict[str, VariableValue]) -> None:
            print(f"program {program_id} after line {line}, execution {next(counter)}:")
            for name in self._request.names:
                if name in variables:
                    text = _format_value(self._launch, variables[name])
                else:
                    text = str(self._constants.get(name, "(not assigned yet, or folded into a constant)"))
                print(escape_control_characters(f"  {name} = {text}"), flush=True)

        with use_virtual_driver(self._target):
            self._reader.run(program_id, print_line)
        if next(counter) == 1:
            print(f"program {program_id} does not reach line {line}", flush=True)


def replay_launch(path: str, settings: Settings, request: PrintRequest | None = None) -> Report:
    launch, target = load_snapshot(path)
    printer = request and _VariablePrinter(path, request)
    with open_session(dataclasses.replace(settings, target=target.name, use_gpu=False)) as session:
        for tensor in (tensor for tensor in map(get_base_tensor, launch.args) if tensor is not None):
            mark_poisoned(tensor.untyped_storage())
        with contextlib.suppress(KernelFailed, UnsupportedKernel):  # The report already lists the failure.
            session.launch(launch)
    if printer:
        with contextlib.suppress(BrokenPipeError, UnsupportedKernel):
            printer.print_variables(session.report)
    return session.report
