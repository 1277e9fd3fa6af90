"""The figures of a kernel and of its source lines. The field names are the keys of the JSON report."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tritonkit.compiler.findings.text import format_location
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.performance.advice.ranking import Advice, WeightedWorkload, rank_advice
from tritonkit.compiler.performance.counts import Counts, sum_counts
from tritonkit.compiler.performance.hardware import Hardware
from tritonkit.compiler.performance.sampling import MAX_WHILE_ITERATIONS
from tritonkit.compiler.performance.time_model import Resource, estimate_time

REPORTED_COUNTS = (
    "requested_bytes",
    "flops",
    "requests",
    "sectors",
    "shared_wavefronts",
    "layout_conversions",
    "spill_bytes",
)
"""The fields of `Counts` that a report has for each kernel and line."""


@dataclass(frozen=True)
class LineSummary:
    """Counts and times are means of one launch."""

    file: str | None
    line: int | None
    source: str
    microseconds: float  # The line's share of the kernel's time, by the time model.
    bound: Resource  # The resource that causes most of that time.
    vector_bytes: int | None  # Of its narrowest tensor access to global memory.
    counts: dict[str, int]


@dataclass(frozen=True)
class KernelSummary:
    """One compiled variant of a kernel. Counts and times are means of one launch."""

    kernel: str
    configuration: str
    hash: str  # Triton's cache key.
    file: str | None
    line: int | None
    launches: int
    analyzed_launches: int
    microseconds: float
    is_measured: bool  # Otherwise `microseconds` is `estimated_microseconds`.
    estimated_microseconds: float
    bound: Resource
    memory_bytes: int
    gigabytes_per_second: float
    teraflops_per_second: float
    peak_teraflops_per_second: float  # For this kernel's mix of tensor-core and other arithmetic.
    counts: dict[str, int]
    registers: int
    spilled_registers: int
    shared_bytes: int
    programs: int
    programs_per_sm: int
    occupancy: float  # The fraction of an SM's threads that `programs_per_sm` programs have.
    occupancy_limiter: str
    waves: float
    imbalance: float
    advice: list[Advice]
    lines: list[LineSummary]
    notes: list[str]

    @property
    def total_microseconds(self) -> float:
        return self.microseconds * self.launches

    @property
    def savable_microseconds(self) -> float:
        """The time of all launches that the first advice would save."""
        return self.total_microseconds * (1 - 1 / self.advice[0].estimated_speedup) if self.advice else 0


def _round_counts(counts: Counts) -> dict[str, int]:
    return {name: round(getattr(counts, name)) for name in REPORTED_COUNTS}


def _summarize_lines(
    items: Sequence[WeightedWorkload], hardware: Hardware, launch_count: int, microseconds: float
) -> list[LineSummary]:
    counts = defaultdict[SourceLine | None, list[Counts]](list)
    seconds = defaultdict[SourceLine | None, Counter[Resource]](Counter)
    vector_sizes = defaultdict[SourceLine | None, list[int]](list)
    for item in items:
        estimate, model = estimate_time(item.workload, hardware), item.workload.model
        for index, entry in enumerate(item.workload.entries):
            line = entry.line or model.definition_line
            counts[line].append(entry.counts.scale(item.weight / launch_count))
            seconds[line].update(
                {key: shares[index] * estimate.seconds * item.weight for key, shares in estimate.shares.items()}
            )
            if entry.site and entry.site.layout:
                vector_sizes[line].append(entry.site.vector_bytes)
    total_seconds = sum(line_seconds.total() for line_seconds in seconds.values()) or 1
    return [
        LineSummary(
            line.file if line else None,
            line.line if line else None,
            linecache.getline(*line).strip() if line else "",
            float(seconds[line].total() / total_seconds * microseconds),
            seconds[line].most_common(1)[0][0] if seconds[line].total() else Resource.ARITHMETIC,
            min(vector_sizes[line], default=None),
            _round_counts(sum_counts(counts[line])),
        )
        for line in sorted(counts, key=lambda line: line or ("", 0))
    ]


def _find_count_limitations(items: Sequence[WeightedWorkload]) -> list[str]:
    model, notes = items[0].workload.model, []
    if loop := model.find_dynamic_schedule():
        location = format_location(*model.lines[loop] or (None, None))
        notes.append(f"The loop at {location} depends on other programs, and is counted as one iteration.")
    if any(item.workload.is_truncated for item in items):
        notes.append(f"A `while` loop is counted only up to {MAX_WHILE_ITERATIONS:,} iterations.")
    return [f"{note} The counts are too low, so there is no advice." for note in notes]


def summarize_kernel(
    items: Sequence[WeightedWorkload], hardware: Hardware, measured_microseconds: float | None
) -> KernelSummary:
    """Return the summary of `items`, the launches of one kernel, which took `measured_microseconds` on average."""
    model, launch_count = items[0].workload.model, sum(item.launch_count for item in items)
    weighted = [(estimate_time(item.workload, hardware), item.weight / launch_count) for item in items]
    dominant, _ = max(weighted, key=lambda pair: pair[0].seconds * pair[1])
    estimated_microseconds = sum(estimate.seconds * weight for estimate, weight in weighted) * 1e6
    microseconds = measured_microseconds or estimated_microseconds
    memory_bytes = sum(estimate.memory_bytes * weight for estimate, weight in weighted)
    totals = sum_counts(item.workload.totals.scale(item.weight / launch_count) for item in items)
    program_count = sum(item.workload.program_count * item.weight for item in items) / launch_count
    peak_flops = hardware.vector_throughput
    if totals.tensor_flops:
        peak_flops = hardware.tensor_throughput * totals.flops / totals.tensor_flops
    resident_count, notes = model.occupancy.programs_per_sm, _find_count_limitations(items)
    file, line = model.definition_line or (None, None)
    return KernelSummary(
        kernel=model.kernel.name,
        configuration=model.kernel.configuration,
        hash=model.kernel.compiled.hash,
        file=file,
        line=line,
        launches=launch_count,
        analyzed_launches=len(items),
        microseconds=microseconds,
        is_measured=bool(measured_microseconds),
        estimated_microseconds=estimated_microseconds,
        bound=dominant.bound,
        memory_bytes=round(memory_bytes),
        gigabytes_per_second=memory_bytes / microseconds / 1e3,
        teraflops_per_second=totals.flops / microseconds / 1e6,
        peak_teraflops_per_second=peak_flops / 1e12,
        counts=_round_counts(totals),
        registers=model.costs.vector_registers,
        spilled_registers=model.costs.spilled_registers,
        shared_bytes=model.costs.shared_bytes,
        programs=round(program_count / model.cluster_size),
        programs_per_sm=resident_count,
        occupancy=resident_count * model.warp_count * model.target.warp_size / model.target.threads_per_sm,
        occupancy_limiter=model.occupancy.limiter,
        waves=program_count / (resident_count * model.target.sm_count),
        imbalance=dominant.imbalance,
        advice=[] if notes else rank_advice(items, hardware),
        lines=_summarize_lines(items, hardware, launch_count, microseconds),
        notes=notes,
    )
