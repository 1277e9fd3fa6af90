"""The report of `tritonkit profile`, as JSON and as text."""

from __future__ import annotations

import dataclasses
import json
import linecache
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tabulate import tabulate

from tritonkit.compiler.findings.text import escape_control_characters, format_count, format_location
from tritonkit.compiler.performance.hardware import Hardware
from tritonkit.compiler.performance.summary import KernelSummary, LineSummary

REPORT_VERSION = 1
SUMMARY_HEADERS = ("kernel", "launches", "us each", "share", "GB/s", "TFLOP/s", "bound", "first advice")
LINE_HEADERS = ("time", "bound", "bytes", "requests", "sectors", "vector", "wavefronts", "converts", "spills")
_TEXT_WIDTH = 120
_MIN_LISTED_SHARE = 0.01


def format_quantity(value: float, unit: str = "") -> str:
    """Return `value` with three significant digits and a decimal prefix: `16.8M`, or `67.1 MB` with a unit."""
    prefixes = iter(["", "k", "M", "G", "T", "P"])
    prefix = next(prefixes)
    while value >= 999.5 and (larger := next(prefixes, None)):
        value, prefix = value / 1000, larger
    return f"{value:.3g}{' ' * bool(unit)}{prefix}{unit}"


def format_microseconds(kernel: KernelSummary) -> str:
    return f"{'' if kernel.is_measured else '~'}{kernel.microseconds:,.1f}"


def format_line_cells(kernel: KernelSummary, line: LineSummary) -> list[str]:
    """Return the cells of `line` under `LINE_HEADERS`. A count of zero is blank."""

    def format_cell(name: str, unit: str = "") -> str:
        return format_quantity(line.counts[name], unit) if line.counts[name] else ""

    return [
        f"{line.microseconds / kernel.microseconds:.0%}",
        line.bound,
        format_cell("requested_bytes", "B"),
        format_cell("requests"),
        format_cell("sectors"),
        f"{line.vector_bytes} B" if line.vector_bytes else "",
        format_cell("shared_wavefronts"),
        format_cell("layout_conversions"),
        format_cell("spill_bytes", "B"),
    ]


def is_notable_line(kernel: KernelSummary, line: LineSummary) -> bool:
    has_events = any(count for name, count in line.counts.items() if name != "flops")
    return has_events or line.microseconds >= _MIN_LISTED_SHARE * kernel.microseconds


class Skipped(NamedTuple):
    """A kernel, or a part of one, that was not profiled."""

    kernel: str
    reason: str


@dataclass(frozen=True)
class PerformanceReport:
    hardware: Hardware
    kernels: Sequence[KernelSummary]  # In descending order of the time that could be saved.
    skipped: Sequence[Skipped] = ()

    def get_share(self, kernel: KernelSummary) -> float:
        return kernel.total_microseconds / sum(other.total_microseconds for other in self.kernels)

    def describe_hardware(self) -> str:
        hardware, is_estimated = self.hardware, not all(kernel.is_measured for kernel in self.kernels)
        return (
            f"{hardware.target.gpu_name} ({hardware.target.name}), {'measured' if hardware.is_measured else 'nominal'} "
            f"ceilings: {hardware.memory_bandwidth / 1e9:,.0f} GB/s, {hardware.tensor_throughput / 1e12:,.0f} TFLOP/s "
            f"in fp16.{' Times marked ~ are estimates.' * is_estimated}"
        )

    def describe_kernel(self, kernel: KernelSummary) -> Iterator[str]:
        """Yield sentences with the figures of one launch of `kernel`."""
        bandwidth_fraction = kernel.gigabytes_per_second * 1e9 / self.hardware.memory_bandwidth
        flops_fraction = kernel.teraflops_per_second / kernel.peak_teraflops_per_second
        yield (
            f"{format_microseconds(kernel)} us, bound by {kernel.bound}. {format_quantity(kernel.memory_bytes, 'B')} "
            f"at {bandwidth_fraction:.0%} of the bandwidth{' (from L2)' * (bandwidth_fraction > 1.1)}, "
            f"{format_quantity(kernel.counts['flops'], 'FLOP')} at {flops_fraction:.0%} of the peak."
        )
        yield (
            f"{kernel.registers} registers, {kernel.spilled_registers:,} spilled, {kernel.shared_bytes:,} shared "
            f"bytes. Occupancy {kernel.occupancy:.0%}: {format_count(kernel.programs_per_sm, 'program')} per SM, "
            f"limited by {kernel.occupancy_limiter}."
        )
        yield (
            f"{format_count(kernel.programs, 'program')} in {kernel.waves:.2f} waves; the longest takes "
            f"{kernel.imbalance:.1f} times the mean. Analyzed {kernel.analyzed_launches:,} of "
            f"{format_count(kernel.launches, 'launch', 'launches')}."
        )
        yield from kernel.notes

    def format_summary_cells(self, kernel: KernelSummary) -> list[str]:
        """Return the cells of `kernel` under `SUMMARY_HEADERS`. Variants of one kernel are named by what differs."""
        settings = [set(other.configuration.split(", ")) for other in self.kernels if other.kernel == kernel.kernel]
        differences = [part for part in kernel.configuration.split(", ") if part not in set.intersection(*settings)]
        return [
            kernel.kernel + (f" ({', '.join(differences)})" if differences else ""),
            f"{kernel.launches:,}",
            format_microseconds(kernel),
            f"{self.get_share(kernel):.0%}",
            f"{kernel.gigabytes_per_second:,.0f}",
            f"{kernel.teraflops_per_second:,.1f}",
            kernel.bound,
            next((f"{advice.kind} {advice.estimated_speedup:.1f}x" for advice in kernel.advice), ""),
        ]

    def _format_kernel(self, kernel: KernelSummary) -> Iterator[str]:
        yield f"{kernel.kernel} ({kernel.configuration})"
        yield from (f"  {sentence}" for sentence in self.describe_kernel(kernel))
        for advice in kernel.advice:
            location = format_location(advice.file, advice.line)
            yield f"  {advice.kind} at {location}, estimated speed-up {advice.estimated_speedup:.1f}x"
            if source := linecache.getline(advice.file or "", advice.line or 0).strip():
                yield f"      {source}"
            yield textwrap.fill(advice.message, _TEXT_WIDTH, initial_indent="    ", subsequent_indent="    ")
        rows = [
            [format_location(line.file, line.line).rpartition("/")[2], *format_line_cells(kernel, line)]
            for line in kernel.lines
            if is_notable_line(kernel, line)
        ]
        if rows:
            yield textwrap.indent(_format_table(rows, ("line", *LINE_HEADERS)), "  ")

    def to_text(self) -> str:
        table = _format_table(list(map(self.format_summary_cells, self.kernels)), SUMMARY_HEADERS)
        parts = [f"{self.describe_hardware()}\n{table}", *("\n".join(self._format_kernel(k)) for k in self.kernels)]
        return escape_control_characters("\n\n".join(parts))

    def to_json(self) -> str:
        hardware = self.hardware
        report: dict[str, Any] = {
            "version": REPORT_VERSION,
            "target": hardware.target.name,
            "ceilings": {
                "gpu": hardware.target.gpu_name,
                "gigabytes_per_second": hardware.memory_bandwidth / 1e9,
                "teraflops_per_second": hardware.tensor_throughput / 1e12,
                "is_measured": hardware.is_measured,
            },
            "kernels": [dataclasses.asdict(kernel) | {"share": self.get_share(kernel)} for kernel in self.kernels],
            "skipped": [entry._asdict() for entry in self.skipped],
        }
        return json.dumps(report, indent=2) + "\n"


def _format_table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    """Return a table without its empty columns."""
    alignment = ["left" if name in ("kernel", "line", "bound", "first advice") else "right" for name in headers]
    used = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    used_headers, used_alignment, *used_rows = (
        [cells[index] for index in used] for cells in (headers, alignment, *rows)
    )
    return tabulate(used_rows, used_headers, colalign=used_alignment, disable_numparse=True)
