"""Renders a profile as text for a terminal."""

import os
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from tritonkit.compiler.findings.text import escape_control_characters, format_count
from tritonkit.compiler.performance.report import PerformanceReport
from tritonkit.compiler.proton.results import KernelProfile

HEADERS = ("scope", "source", "calls", "cycles/call", "cycles/warp", "share", "least/warp", "most/warp")


def format_title(kernel: KernelProfile) -> str:
    mean_microseconds = kernel.nanoseconds / kernel.launches / 1e3
    launches = format_count(kernel.launches, "launch", "launches")
    return f"{kernel.name} ({kernel.configuration}): {launches}, {mean_microseconds:,.1f} us each"


def format_notes(kernel: KernelProfile) -> Iterator[str]:
    if kernel.every_program > 1:
        yield f"One program in {kernel.every_program} was profiled and counted; --every-program 1 profiles all."
    if kernel.dropped:
        yield f"{kernel.dropped:,} of {kernel.records:,} records did not fit the timeline. The totals include them."


def format_rows(kernel: KernelProfile) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield the depth in the scope tree and the cells of each row."""
    for depth, index in kernel.walk_scopes():
        scope = kernel.scopes[index]
        source = f"{os.path.basename(scope.file)}:{scope.line}" if scope.file else ""
        metrics = (scope.calls, scope.cycles / scope.calls, scope.cycles / scope.warps)
        distribution = (f"{scope.share:.1%}", f"{scope.least:,.0f}", f"{scope.most:,.0f}")
        yield depth, (scope.name, source, *(f"{metric:,.0f}" for metric in metrics), *distribution)


def render_table(report: PerformanceReport, kernels: Sequence[KernelProfile]) -> str:
    parts = [report.to_text()] if report.kernels else []
    for kernel in kernels:
        indented = [(". " * depth + name, *rest) for depth, (name, *rest) in format_rows(kernel)]
        alignment = ("left", "left", *["right"] * (len(HEADERS) - 2)) if indented else None
        table = tabulate(indented, HEADERS, colalign=alignment, disable_numparse=True)
        parts.append("\n".join([format_title(kernel), table, *format_notes(kernel)]))
    parts += [f"not profiled: {kernel}: {reason}" for kernel, reason in report.skipped]
    text = escape_control_characters("\n\n".join(parts))
    return text or "tritonkit: no Triton kernel was launched, so nothing was profiled"
