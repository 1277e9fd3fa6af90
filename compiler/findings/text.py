"""Renders a report for a terminal."""

import contextlib
import linecache
import operator
import os
import re
from collections.abc import Iterator
from itertools import takewhile

from tritonkit.compiler.findings.records import Access, Finding, Frame, Kind, LaunchRecord, TensorRecord
from tritonkit.compiler.findings.report import Report

NEAR_GROWTH_FACTOR = 1024
"""A predicted overflow is listed by default if its `growth_factor` is at most this."""
_MAX_FRAMES = 6  # Printed per launch. The JSON report has the others.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that source lines, paths and messages cannot control the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_location(file: str | None, line: int | None) -> str:
    """Return `file:line`, with a relative path if `file` is under the working directory."""
    if not file:
        return "an unknown line"
    with contextlib.suppress(OSError):  # The script may have deleted its working directory.
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line}"


def describe_access(access: Access, kind: Kind) -> str:
    target = f" of {access.argument}{list(access.index) if access.index else ''}" if access.argument else ""
    accessor = f" by program {access.program}" if access.program else " by another program" * (kind is Kind.GLOBAL_RACE)
    return f"{access.op}{target}{accessor}"


def _format_access(access: Access, kind: Kind) -> Iterator[str]:
    yield f"  {describe_access(access, kind)}"
    if access.file and access.line:
        yield f"    {format_location(access.file, access.line)}"
        if source := linecache.getline(access.file, access.line).strip():
            yield f"      {source}"


def _format_frame(frame: Frame) -> str:
    return f"{format_location(frame.file, frame.line)} in {frame.function}"


def _format_tensor(name: str, tensor: TensorRecord) -> str:
    allocation = f", allocated at {_format_frame(tensor.allocation)}" if tensor.allocation else ""
    return f"{name}: {tensor.dtype}, shape {tensor.shape}, strides {tensor.strides}{allocation}"


def describe_launch(launch: LaunchRecord, finding: Finding) -> str:
    kernel = f" of {launch.kernel}" * (launch.kernel != finding.kernel)
    replay = f" in replay {launch.replay:,} of its graph" if launch.replay else ""
    scalars = "".join(f", {name}={value}" for name, value in launch.scalars.items())
    return f"launch {launch.number:,}{kernel}{replay}: grid {launch.grid}{scalars}"


def _format_launch(launch: LaunchRecord, finding: Finding) -> Iterator[str]:
    """Yield the lines for `launch`, with the tensors that `finding` names and enough frames to tell it from others."""
    yield f"  {describe_launch(launch, finding)}"
    for name, tensor in launch.tensors.items():
        if any(access.argument == name for access in finding.accesses):
            yield f"    {_format_tensor(name, tensor)}"
    other_stacks = (other.stack for other in finding.launches if other is not launch)
    common_lengths = (len(list(takewhile(bool, map(operator.eq, launch.stack, stack)))) for stack in other_stacks)
    for frame in launch.stack[: max(_MAX_FRAMES, max(common_lengths, default=0) + 1)]:
        yield f"    from {_format_frame(frame)}"


def _format_finding(finding: Finding) -> Iterator[str]:
    occurrences = f" (seen {finding.count:,} times)" if finding.count > 1 else ""
    yield f"{finding.severity.value}: {finding.kind.value} in {finding.kernel}{occurrences}"
    yield f"  {finding.message}"
    for access in finding.accesses:
        yield from _format_access(access, finding.kind)
    for launch in finding.launches:
        yield from _format_launch(launch, finding)
    yield ""


def _format_predictions(findings: list[Finding], show_all: bool, option: str) -> Iterator[str]:
    def count_kernels(group: list[Finding]) -> str:
        return format_count(len({finding.kernel for finding in group}), "kernel")

    summarized = [] if show_all else [item for item in findings if (item.growth_factor or 0) > NEAR_GROWTH_FACTOR]
    if summarized:
        sizes = f"at over {NEAR_GROWTH_FACTOR:,} times these sizes"
        yield f"warning: offset-overflow in {count_kernels(summarized)}, {sizes}: {option} lists the lines"
    if listed := [finding for finding in findings if finding not in summarized]:
        sizes = "at larger sizes than these"
        yield f"warning: offset-overflow in {count_kernels(listed)}, {sizes}: widen with .to(tl.int64)"
        for finding in listed:
            location = format_location(finding.accesses[0].file, finding.accesses[0].line)
            yield f"  {finding.kernel}, {location}: {finding.message}"
    if findings:
        yield ""


def _format_summary(report: Report) -> str:
    if not report.launches:
        return "no Triton kernel was launched, so nothing was checked"
    errors = len(report.errors)
    counts = {"error": errors, "warning": len(report.findings) - errors, "unchecked item": len(report.unchecked)}
    totals = ", ".join(format_count(count, noun) for noun, count in counts.items() if count)
    launches = format_count(report.launches, "launch", "launches")
    return f"{totals or 'no findings'} in {launches}" + f" ({report.suppressed:,} suppressed)" * bool(report.suppressed)


def render_report(
    report: Report,
    *,
    show_predictions: bool = False,
    omit_predictions: bool = False,
    predictions_option: str = "--show-predictions",
) -> str:
    """Format `report`. `predictions_option` is how the user of this interface sets `show_predictions`."""
    findings = report.findings
    predictions = [finding for finding in findings if finding.is_prediction and not omit_predictions]
    # Predictions are first, so that errors stay on screen.
    lines = list(_format_predictions(predictions, show_predictions, predictions_option))
    lines += [line for finding in findings if not finding.is_prediction for line in _format_finding(finding)]
    lines += [f"unchecked: {entry.kernel}: {entry.reason}" for entry in report.unchecked]
    return escape_control_characters("\n".join([*lines, f"tritonkit: {_format_summary(report)}"]))
