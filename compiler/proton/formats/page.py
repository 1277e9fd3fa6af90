"""Renders a profile as one self-contained HTML page."""

import dataclasses
import json
import linecache
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritonkit.compiler.findings.text import format_location
from tritonkit.compiler.performance import report as performance_report
from tritonkit.compiler.performance.report import PerformanceReport
from tritonkit.compiler.performance.summary import KernelSummary
from tritonkit.compiler.proton.formats import table
from tritonkit.compiler.proton.results import KernelProfile

_CONTEXT_LINES = 8  # Lines of source shown before each line that has figures.


def _build_listings(summary: KernelSummary | None, profile: KernelProfile | None) -> list[dict[str, Any]]:
    """Return, for each source file, the lines near those that have figures, scopes or advice."""
    annotations: dict[tuple[str | None, int | None], dict[str, Any]] = {}

    def annotate_line(file: str | None, line: int | None) -> dict[str, Any]:
        return annotations.setdefault((file, line), {"labels": []})

    if summary:
        annotate_line(summary.file, summary.line)
        for line in summary.lines:
            if performance_report.is_notable_line(summary, line):
                annotate_line(line.file, line.line).update(
                    cells=performance_report.format_line_cells(summary, line),
                    share=line.microseconds / summary.microseconds,
                )
        for advice in summary.advice:
            annotate_line(advice.file, advice.line)["labels"].append(advice.kind)
    for scope in [profile.scopes[index] for _, index in profile.walk_scopes()] if profile else []:
        annotate_line(scope.file, scope.line)["labels"].append(f"{scope.name} {scope.share:.1%}")
    listings = []
    for file in dict.fromkeys(file for file, _ in annotations if file):
        numbers = [number or 0 for other_file, number in annotations if other_file == file]
        shown_numbers = {number + offset for number in numbers for offset in range(-_CONTEXT_LINES, 3)}
        lines = [
            {"number": number, "text": text.rstrip(), **annotations.get((file, number), {})}
            for number, text in enumerate(linecache.getlines(file), 1)
            if number in shown_numbers and min(numbers) - 1 <= number <= max(numbers)
        ]
        listings.append({"file": file, "lines": lines})
    return listings


def _profile_to_json(profile: KernelProfile) -> dict[str, Any]:
    slices, spans, tree = profile.timeline, profile.block_spans, list(profile.walk_scopes())
    shown_warps, sampled_warps = profile.timeline_warps
    origin = min((array["start"].min() for array in (slices, spans) if len(array)), default=0)

    def array_to_json(array: Any) -> dict[str, list[int]]:
        return {name: (array[name] - origin * (name == "start")).tolist() for name in array.dtype.names}

    return {
        "notes": [
            *table.format_notes(profile),
            f"The timeline of one SM is available for {shown_warps:,} of the last launch's {sampled_warps:,} sampled "
            "warps.",
        ],
        "rows": [
            [index, depth, cells] for (_, index), (depth, cells) in zip(tree, table.format_rows(profile), strict=True)
        ],
        "slices": array_to_json(slices),
        "spans": array_to_json(spans),
    }


def _summary_to_json(report: PerformanceReport, summary: KernelSummary) -> dict[str, Any]:
    return {
        "cells": report.format_summary_cells(summary),
        "sentences": list(report.describe_kernel(summary)),
        "advice": [
            dataclasses.asdict(advice) | {"location": format_location(advice.file, advice.line).rpartition("/")[2]}
            for advice in summary.advice
        ],
        "intensity": summary.counts["flops"] / max(summary.memory_bytes, 1),
        "teraflops": summary.teraflops_per_second,
        "share": report.get_share(summary),
    }


def _kernel_to_json(
    report: PerformanceReport, summary: KernelSummary | None, profile: KernelProfile | None
) -> dict[str, Any]:
    return {
        "title": table.format_title(profile) if profile else summary and f"{summary.kernel} ({summary.configuration})",
        "summary": summary and _summary_to_json(report, summary),
        "scopes": profile and _profile_to_json(profile),
        "listings": _build_listings(summary, profile),
    }


def render_page(report: PerformanceReport, profiles: Sequence[KernelProfile]) -> str:
    unpaired, hardware = list(profiles), report.hardware
    kernels = []
    for summary in report.kernels:
        if profile := next((profile for profile in unpaired if profile.hash == summary.hash), None):
            unpaired.remove(profile)
        kernels.append(_kernel_to_json(report, summary, profile))
    data = {
        "hardware": report.describe_hardware(),
        "smCount": hardware.target.sm_count,
        "ceilings": {
            "terabytes": hardware.memory_bandwidth / 1e12,
            "tensor": hardware.tensor_throughput / 1e12,
            "vector": hardware.vector_throughput / 1e12,
        },
        "summaryHeaders": performance_report.SUMMARY_HEADERS,
        "lineHeaders": performance_report.LINE_HEADERS,
        "scopeHeaders": table.HEADERS,
        "kernels": [*kernels, *(_kernel_to_json(report, None, profile) for profile in unpaired)],
        "skipped": report.skipped,
    }
    # Escaping `<` prevents a name or a source line from closing the script element that contains the JSON.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace("PROFILE_JSON", text)
