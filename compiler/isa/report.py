"""The report of `tritonkit isa`, as text and as JSON."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tabulate import tabulate

from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.findings.text import escape_control_characters, format_count, format_location
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.isa.costs import Costs, Instruction, Loop

# The field of `Costs`, its label on AMD, and its label on NVIDIA.
_METRICS = [
    ("code_bytes", "code bytes", "code bytes"),
    ("vector_registers", "VGPRs", "registers"),
    ("scalar_registers", "SGPRs", None),
    ("spilled_registers", "spilled registers", "spilled registers"),
    ("shared_bytes", "LDS bytes", "shared bytes"),
    ("occupancy", "occupancy (programs per CU)", "occupancy (programs per SM)"),
]
_TRACED_KINDS: dict[str, Callable[[Instruction], bool]] = {
    "v_readfirstlane": lambda instruction: instruction.is_readfirstlane,
    "spill": lambda instruction: instruction.is_spill,
}


class LaunchAssumption(NamedTuple):
    """An assumption that a variant depends on and that is checked before each launch."""

    description: str
    line: SourceLine | None


@dataclass
class VariantEntry:
    """The launches of one kernel that run the same machine code."""

    kernel: str
    constants: str
    configuration: str
    plain: Costs
    optimized: Costs | None
    assumptions: list[LaunchAssumption]
    scalar_predicates: int
    rejections: Sequence[str]
    hot_instructions: tuple[float, float]  # Of the plain and the optimized code, for the same number of elements.
    alignment: dict[str, int]  # The divisor of each argument that the layouts depend on.
    edge_masks: list[SourceLine | None]  # The masks that only edge tiles evaluate.
    has_invariant_offsets: bool = False
    launch_count: int = 0


def _count_traced_instructions(costs: Costs) -> Counter[tuple[str, SourceLine | None, bool]]:
    """Count the instructions of `_TRACED_KINDS` by kind, source line, and whether they are in a loop."""
    loop_counts = Counter(costs.loop_instructions)
    counts: Counter[tuple[str, SourceLine | None, bool]] = Counter()
    for instructions, in_loop in [(loop_counts, True), (Counter(costs.instructions) - loop_counts, False)]:
        for instruction, count in instructions.items():
            counts.update(
                {
                    (kind, instruction.line, in_loop): count
                    for kind, matches in _TRACED_KINDS.items()
                    if matches(instruction)
                }
            )
    return counts


def _location_to_json(line: SourceLine | None) -> dict[str, Any]:
    return {"file": line and line.file, "line": line and line.line}


def _costs_to_json(costs: Costs) -> dict[str, Any]:
    def loop_to_json(loop: Loop) -> dict[str, Any]:
        mix = {unit.value: count for unit, count in loop.instruction_mix.items()}
        return _location_to_json(loop.line) | {"depth": loop.depth, "instructions": len(loop.instructions), "mix": mix}

    traced = [
        {"kind": kind, **_location_to_json(line), "in_loop": in_loop, "count": count}
        for (kind, line, in_loop), count in _count_traced_instructions(costs).items()
    ]
    metrics = {name: getattr(costs, name) for name, _, _ in _METRICS}
    return metrics | {"loops": list(map(loop_to_json, costs.loops)), "traced": traced}


def _format_source_line(line: SourceLine | None) -> str:
    return format_location(*line or (None, None))


def _pair_loops(plain: Sequence[Loop], optimized: Sequence[Loop]) -> Iterator[tuple[Loop | None, Loop | None]]:
    """Pair the loops in order, or by source line if the compiler has split or removed loops."""
    if len(plain) == len(optimized):
        yield from zip(plain, optimized, strict=True)
        return
    for line in dict.fromkeys(loop.line for loop in (*plain, *optimized)):
        yield from itertools.zip_longest(
            *([loop for loop in loops if loop.line == line] for loops in (plain, optimized))
        )


def _build_loop_rows(loops: Sequence[Loop | None]) -> Iterator[list[Any]]:
    first = next(filter(None, loops))
    yield [
        f"{'inner ' * (first.depth > 1)}loop at {_format_source_line(first.line)}",
        *(loop and len(loop.instructions) for loop in loops),
    ]
    for unit in first.instruction_mix:
        if any(counts := [loop and loop.instruction_mix[unit] for loop in loops]):
            yield [f"- {unit.value}", *counts]


def _build_rows(columns: list[Costs], target: Target) -> Iterator[list[Any]]:
    for name, amd_label, nvidia_label in _METRICS:
        if label := amd_label if target.is_amd else nvidia_label:
            yield [label, *(getattr(costs, name) for costs in columns)]
    for loops in _pair_loops(*(costs.loops for costs in columns)):
        yield from _build_loop_rows(loops)
    traced = list(map(_count_traced_instructions, columns))
    for key in dict.fromkeys(itertools.chain(*traced)):
        kind, line, in_loop = key
        yield [f"{kind}{' in a loop' * in_loop} at {_format_source_line(line)}", *(counts[key] for counts in traced)]


def _format_entry(entry: VariantEntry, target: Target) -> Iterator[str]:
    launches = format_count(entry.launch_count, "launch", "launches")
    yield f"{entry.kernel}({entry.configuration}) on {target.name}, {launches}"
    columns = [entry.plain, entry.optimized or entry.plain]
    yield tabulate(_build_rows(columns, target), ["", "plain", "optimised"], intfmt=",")
    if not entry.optimized:
        yield f"left as it is: {'; '.join(entry.rejections) or 'no fact holds, and no predicate needs rewriting'}"
    else:
        yield from (f"not improved further: {reason}" for reason in entry.rejections)
    if entry.alignment or entry.edge_masks:
        yield "hot instructions for the same elements: {:,.0f} plain, {:,.0f} optimised".format(*entry.hot_instructions)
    if entry.edge_masks:
        yield f"masks left to edge tiles: {', '.join(map(_format_source_line, entry.edge_masks))}"
    if entry.scalar_predicates:
        yield f"TDM predicates made scalar: {entry.scalar_predicates}"
    if entry.assumptions:
        yield "checked at launch:"
        yield from (
            f"  {f'{_format_source_line(line)}: ' if line else ''}{description}"
            for description, line in entry.assumptions
        )


@dataclass(kw_only=True)
class KernelListing:
    entries: list[VariantEntry] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)  # Kernel name -> why its code could not be read.


@dataclass
class IsaReport(KernelListing):
    target: Target

    def to_text(self) -> str:
        parts = ["\n".join(_format_entry(entry, self.target)) for entry in self.entries]
        parts += [f"{kernel} was not read: {reason}" for kernel, reason in self.unread.items()]
        return escape_control_characters("\n\n".join(parts)) or "tritonkit: the script launched no kernel"

    def to_json(self) -> str:
        def entry_to_json(entry: VariantEntry) -> dict[str, Any]:
            return {
                "kernel": entry.kernel,
                "constants": entry.constants,
                "configuration": entry.configuration,
                "launches": entry.launch_count,
                "plain": _costs_to_json(entry.plain),
                "optimized": entry.optimized and _costs_to_json(entry.optimized),
                "facts": [{"fact": description, **_location_to_json(line)} for description, line in entry.assumptions],
                "scalar_predicates": entry.scalar_predicates,
                "rejections": list(entry.rejections),
                "alignment": entry.alignment,
                "edge_masks": list(map(_location_to_json, entry.edge_masks)),
                "hot_instructions": dict(zip(("plain", "optimized"), entry.hot_instructions, strict=True)),
            }

        unread = [{"kernel": name, "reason": reason} for name, reason in self.unread.items()]
        report = {
            "version": 1,
            "target": self.target.name,
            "kernels": list(map(entry_to_json, self.entries)),
            "unread": unread,
        }
        return json.dumps(report, indent=2) + "\n"
