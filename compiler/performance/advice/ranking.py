"""Applies every rule to the workloads of a kernel, and ranks the proposals by the time that they save."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.performance.advice import block_rules, compute_rules, grid_rules, memory_rules
from tritonkit.compiler.performance.advice.proposals import AdviceKind, Proposal, Rule
from tritonkit.compiler.performance.hardware import Hardware
from tritonkit.compiler.performance.time_model import HOST_LAUNCH_SECONDS, Resource, estimate_time
from tritonkit.compiler.performance.workload import Workload

MIN_SPEEDUP = 1.2
MIN_LATENCY_SPEEDUP = 1.35  # For the kinds whose estimate rests on the assumed latency of memory.
_LATENCY_KINDS = (AdviceKind.LOW_OCCUPANCY, AdviceKind.UNPIPELINED_LOOP)
MIN_SAVED_SECONDS = 2e-6  # Per launch.
MIN_REPEATED_LAUNCHES = 20
_MAX_SPEEDUP = 1000

_CODE_RULES: list[Rule] = [
    compute_rules.propose_tensor_cores,
    compute_rules.propose_float32,
    compute_rules.propose_spill_removal,
    memory_rules.propose_coalescing,
    memory_rules.propose_vectorization,
    memory_rules.propose_conflict_removal,
]
_propose_explicit_pipelining: Rule = functools.partial(memory_rules.propose_pipelining, is_explicit=True)
_propose_other_pipelining: Rule = functools.partial(memory_rules.propose_pipelining, is_explicit=False)


@dataclass(frozen=True)
class Advice:
    kind: AdviceKind
    file: str | None
    line: int | None
    message: str
    estimated_speedup: float


class WeightedWorkload(NamedTuple):
    """An analyzed launch, which stands for `launch_count` launches that do `weight` times its work in total."""

    workload: Workload
    launch_count: int
    weight: float
    eager_count: int  # The launches that the host made one by one, outside a graph.


def _iter_savings(workload: Workload, hardware: Hardware) -> Iterator[tuple[Proposal, float]]:
    """Yield each proposal for `workload`, with the seconds that it saves.

    A symptom must not outrank its cause. So the rules that hide latency are applied as if all programs were equal, and
    low occupancy is judged once the code is repaired. Small blocks are judged only if the grid fills the GPU.
    """

    def apply_rule(rule: Rule, base: Workload) -> Iterator[tuple[Proposal, float]]:
        if proposal := rule(base):
            yield proposal, estimate_time(base, hardware).seconds - estimate_time(proposal.changed, hardware).seconds

    repaired = balanced = replace(workload, is_balanced=True)
    for rule in (*_CODE_RULES, _propose_explicit_pipelining):
        repaired = proposal.changed if (proposal := rule(repaired)) else repaired
    for rule in (*_CODE_RULES, grid_rules.propose_balancing):
        yield from apply_rule(rule, workload)
    for rule in (_propose_explicit_pipelining, grid_rules.propose_larger_grid, grid_rules.propose_whole_waves):
        yield from apply_rule(rule, balanced)
    for rule in (grid_rules.propose_higher_occupancy, _propose_other_pipelining):
        yield from apply_rule(rule, repaired)
    if estimate_time(workload, hardware).bound is Resource.LAUNCH:
        yield from apply_rule(grid_rules.propose_fewer_programs, workload)
    elif not any(rule(balanced) for rule in (grid_rules.propose_larger_grid, grid_rules.propose_higher_occupancy)):
        yield from apply_rule(block_rules.propose_larger_blocks, repaired)


@cache_per_kernel
def _find_savings(workload: Workload, hardware: Hardware) -> list[tuple[Proposal, float]]:
    """Return the best proposal of each kind that saves more than `MIN_SAVED_SECONDS`, and its saving."""
    savings = sorted(_iter_savings(workload, hardware), key=lambda saving: saving[1])
    return list({saving[0].kind: saving for saving in savings if saving[1] > MIN_SAVED_SECONDS}.values())


def _propose_merged_launches(
    item: WeightedWorkload, seconds: float, repeat_count: int, hardware: Hardware
) -> tuple[Proposal, float]:
    """Return the proposal to merge `repeat_count` launches, and the time that it saves for those of `item`."""
    workload = item.workload
    merged = replace(
        workload.map_entries(lambda entry: entry._replace(counts=entry.counts.scale(item.weight))),
        program_count=workload.program_count * item.weight,
        arguments=[argument._replace(span_bytes=argument.span_bytes * item.weight) for argument in workload.arguments],
    )
    message = (
        f"Each launch keeps the GPU busy for about {seconds * 1e6:.1f} us, and takes the host about "
        f"{HOST_LAUNCH_SECONDS * 1e6:.0f} us. Merge the launches into one with a larger grid, or capture them in a "
        f"CUDA graph, which gains up to {HOST_LAUNCH_SECONDS / seconds:.1f}x."
    )
    proposal = Proposal(AdviceKind.LAUNCH_BOUND, workload.model.definition_line, merged, lambda: message)
    merged_seconds = max(
        estimate_time(merged, hardware).seconds, HOST_LAUNCH_SECONDS * item.launch_count / repeat_count
    )
    return proposal, HOST_LAUNCH_SECONDS * item.launch_count - merged_seconds


def rank_advice(items: Sequence[WeightedWorkload], hardware: Hardware) -> list[Advice]:
    """Return the advice that would make the launches `items` at least `MIN_SPEEDUP` times faster, the best first."""
    launch_count = sum(item.launch_count for item in items)
    is_repeated = sum(item.eager_count for item in items) >= MIN_REPEATED_LAUNCHES
    total_seconds, savings = 0.0, defaultdict[AdviceKind, list[tuple[float, Proposal]]](list)
    for item in items:
        seconds = estimate_time(item.workload, hardware).seconds
        if is_repeated and 2 * item.eager_count > item.launch_count and seconds < HOST_LAUNCH_SECONDS:
            proposal, saved_seconds = _propose_merged_launches(item, seconds, launch_count, hardware)
            savings[proposal.kind].append((saved_seconds, proposal))
            total_seconds += HOST_LAUNCH_SECONDS * item.launch_count
            continue
        total_seconds += seconds * item.weight
        for proposal, saved_seconds in _find_savings(item.workload, hardware):
            savings[proposal.kind].append(
                (min(saved_seconds, (1 - 1 / _MAX_SPEEDUP) * seconds) * item.weight, proposal)
            )
    advice = []
    for kind, kind_savings in savings.items():
        speedup = total_seconds / (total_seconds - sum(seconds for seconds, _ in kind_savings))
        if speedup >= (MIN_LATENCY_SPEEDUP if kind in _LATENCY_KINDS else MIN_SPEEDUP):
            _, proposal = max(kind_savings, key=lambda saving: saving[0])
            file, line = proposal.line or items[0].workload.model.definition_line or (None, None)
            advice.append(Advice(kind, file, line, proposal.describe(), round(speedup, 2)))
    return sorted(advice, key=lambda entry: -entry.estimated_speedup)
