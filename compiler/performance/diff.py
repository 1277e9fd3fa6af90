"""Compares two reports of `tritonkit profile`, by kernel and by source line."""

from __future__ import annotations

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.text import escape_control_characters, format_count

_SUPPORTED_VERSION = 1
_MIN_LISTED_CHANGE = 0.005
_KERNEL_FIGURES = ("launches", "microseconds", "registers", "spilled_registers", "shared_bytes", "occupancy")


class _Kernel(NamedTuple):
    name: str
    configuration: str
    figures: dict[str, float]
    counts: dict[str, float]
    line_counts: dict[str, Counter[str]]  # By source text, so that a line matches after it has moved.
    line_numbers: dict[str, int]
    advice_kinds: set[str]


class Comparison(NamedTuple):
    text: str
    regression_count: int


def _parse_kernel(entry: Any) -> _Kernel:
    line_counts, line_numbers = defaultdict[str, Counter[str]](Counter), dict[str, int]()
    for line in entry["lines"]:
        source = str(line["source"] or f"line {line['line']}")
        line_counts[source].update({str(name): int(count) for name, count in line["counts"].items()})
        line_numbers.setdefault(source, int(line["line"] or 0))
    return _Kernel(
        str(entry["kernel"]),
        str(entry["configuration"]),
        {name: float(entry[name]) for name in _KERNEL_FIGURES},
        {str(name): float(count) for name, count in entry["counts"].items()},
        line_counts,
        line_numbers,
        {str(advice["kind"]) for advice in entry["advice"]},
    )


def _read_report(path: str) -> tuple[str, list[_Kernel], set[str]]:
    """Return the target, the kernels and the names of the skipped kernels of the report in the file `path`."""
    try:
        report = json.loads(Path(path).read_bytes())
        if report["version"] != _SUPPORTED_VERSION:
            raise TritonkitError(f"{path!r} has version {report['version']!r}: upgrade tritonkit to read it")
        skipped_names = {str(entry["kernel"]) for entry in report["skipped"]}
        return str(report["target"]), list(map(_parse_kernel, report["kernels"])), skipped_names
    except OSError as error:
        raise TritonkitError(f"cannot read {path!r}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise TritonkitError(f"{path!r} is not a report that `tritonkit profile --report` wrote") from None


def _pair_kernels(old: Sequence[_Kernel], new: Sequence[_Kernel]) -> Iterator[tuple[_Kernel | None, _Kernel | None]]:
    """Pair the variants of each kernel that have the same configuration, and then the others, by order of size."""
    for name in dict.fromkeys(kernel.name for kernel in (*new, *old)):
        old_variants, new_variants = (
            sorted((k for k in kernels if k.name == name), key=lambda kernel: kernel.counts.get("requested_bytes", 0))
            for kernels in (old, new)
        )
        for variant in new_variants[:]:
            if match := next((other for other in old_variants if other.configuration == variant.configuration), None):
                old_variants.remove(match)
                new_variants.remove(variant)
                yield match, variant
        yield from itertools.zip_longest(old_variants, new_variants)


def _format_rows(
    old: dict[str, Any], new: dict[str, Any], regressions: Sequence[str] = (), prefix: str = ""
) -> Iterator[list[str]]:
    """Yield a row for each figure that has changed."""
    for name in dict.fromkeys([*old, *new]):
        before, after = old.get(name, 0), new.get(name, 0)
        if name in regressions or abs(after - before) > _MIN_LISTED_CHANGE * before:
            values = (f"{value:,.0f}" if float(value).is_integer() else f"{value:,.2f}" for value in (before, after))
            change = f"{after / before - 1:+,.0%}" if before else "new"
            yield [prefix + name, *values, change, "regression" * (name in regressions)]


def _compare_kernels(old: _Kernel, new: _Kernel, max_increase: float | None) -> Comparison:
    regressions = [
        name
        for name, count in new.counts.items()
        if max_increase is not None and count > old.counts.get(name, count) * (1 + max_increase / 100)
    ]
    rows = [*_format_rows(old.figures, new.figures), *_format_rows(old.counts, new.counts, regressions)]
    numbers = old.line_numbers | new.line_numbers
    for source in sorted(numbers, key=numbers.__getitem__):
        prefix = f"{'' if source in new.line_numbers else 'old '}line {numbers[source]}: "
        rows += _format_rows(old.line_counts.get(source, {}), new.line_counts.get(source, {}), prefix=prefix)
    lines = [f"{new.name} ({' -> '.join(dict.fromkeys([old.configuration, new.configuration]))})"]
    alignment = ("left", "right", "right", "right", "left")
    lines += [
        tabulate(rows, ("", "old", "new", "change", ""), colalign=alignment, disable_numparse=True)
        if rows
        else "no change"
    ]
    lines += [f"new advice: {kind}" for kind in sorted(new.advice_kinds - old.advice_kinds)]
    lines += [f"resolved advice: {kind}" for kind in sorted(old.advice_kinds - new.advice_kinds)]
    return Comparison("\n".join(lines), len(regressions))


def compare_reports(old_path: str, new_path: str, max_increase: float | None) -> Comparison:
    """Compare two report files.

    With `max_increase`, a regression is a count of one launch that grows by more than that percentage, or a kernel
    whose counts are missing from the new report.
    """
    (old_target, old_kernels, _), (new_target, new_kernels, skipped_names) = map(_read_report, (old_path, new_path))
    parts = [f"target: {old_target} -> {new_target}"] * (old_target != new_target)
    regression_count, new_names = 0, {kernel.name for kernel in new_kernels}
    for old, new in _pair_kernels(old_kernels, new_kernels):
        if old and new:
            text, count = _compare_kernels(old, new, max_increase)
        elif old:
            count = max_increase is not None and (old.name in skipped_names or old.name not in new_names)
            text = f"{old.name} ({old.configuration}) is only in the old report{': regression' * count}"
        elif new:
            text, count = f"{new.name} ({new.configuration}) is only in the new report", 0
        parts.append(text)
        regression_count += count
    if max_increase is not None:
        parts.append(f"tritonkit: {format_count(regression_count, 'regression')} above {max_increase:g}%")
    return Comparison(
        escape_control_characters("\n\n".join(parts)) or "tritonkit: neither report has a kernel", regression_count
    )
