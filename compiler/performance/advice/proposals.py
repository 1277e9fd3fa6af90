"""The interface of a rule, which proposes one kind of change to a workload."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.performance.workload import Entry, Workload


class AdviceKind(enum.StrEnum):
    UNCOALESCED_ACCESS = "uncoalesced-access"
    UNVECTORIZED_ACCESS = "unvectorized-access"
    BANK_CONFLICT = "bank-conflict"
    REGISTER_SPILL = "register-spill"
    UNDERFILLED_GRID = "underfilled-grid"
    PARTIAL_WAVE = "partial-wave"
    LOW_OCCUPANCY = "low-occupancy"
    UNPIPELINED_LOOP = "unpipelined-loop"
    FLOAT64_ARITHMETIC = "float64-arithmetic"
    TENSOR_CORES_UNUSED = "tensor-cores-unused"
    LOAD_IMBALANCE = "load-imbalance"
    LAUNCH_BOUND = "launch-bound"


class Proposal(NamedTuple):
    kind: AdviceKind
    line: SourceLine | None
    changed: Workload
    describe: Callable[[], str]  # Returns the evidence and the change. It is called only if the gain is significant.


Rule = Callable[[Workload], Proposal | None]


def rank_lines(entries: Iterable[Entry], get_cost: Callable[[Entry], float]) -> list[SourceLine | None]:
    """Return the distinct lines of `entries` in descending order of their total cost."""
    costs = Counter[SourceLine | None]()
    for entry in entries:
        costs[entry.line] += get_cost(entry)  # type: ignore[assignment]
    return [line for line, _ in costs.most_common()]


def format_other_lines(lines: list[SourceLine | None]) -> str:
    """Return a sentence that lists `lines` except the first, or an empty string."""
    numbers = sorted({line.line for line in lines[1:] if line and lines[0] and line.file == lines[0].file})
    if not numbers:
        return ""
    return f" The estimate includes line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}."
