"""Checks one launch's use of shared and tensor memory with its actual values, for a kernel that has no proof.

A program's buffer and barrier operations depend on a few scalars. The host replays only that slice of the kernel, once
for each program class, and caches the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from tritonkit.compiler.compat.buffer_allocation import read_with_allocations
from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.consan.event_interpreter import AccessBudget, ReplayState
from tritonkit.compiler.consan.inlining import inline_calls
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.consan.program_classes import ProgramClass
from tritonkit.compiler.consan.regions import Region, build_alias_rows
from tritonkit.compiler.consan.sliced_kernel import ExecutionContext, SlicedKernel
from tritonkit.compiler.executor.executor import iter_program_ids
from tritonkit.compiler.findings.records import Access, Finding, UncheckedItem
from tritonkit.compiler.happens_before.hazards import Event, Hazard
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.types import Kind as TypeKind

_MAX_CACHE_ENTRIES = 1 << 16
_LAUNCH_CONTROL_REASON = "the replay assumed that launch control cancels no program"

CheckResult = tuple[list[Finding | UncheckedItem], bool]
"""The diagnostics to report, and whether the launch would hang or trap."""


class _ReplayResult(NamedTuple):
    """The result of replaying one program. `unchecked_reason` is nonempty if the replay stopped early."""

    hazards: list[Hazard]
    is_fatal: bool
    unchecked_reason: str


class ReplayChecker:
    """One kernel's slice, with its cached check results."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.kernel, self.module = kernel, inline_calls(read_with_allocations(kernel))
        self.sliced_kernel = sliced_kernel = SlicedKernel(kernel, self.module)
        self.buffers, self.classifier = sliced_kernel.buffers, sliced_kernel.classifier
        self._control_parameters = sliced_kernel.control_parameters
        self.alias_rows = build_alias_rows(self.buffers, options.skip_alias_matrix)
        self.total_cost = AccessBudget(comparison_count=sum(len(row or ()) for row in self.alias_rows))
        self._depends_only_on_scalars = set(self._control_parameters.values()) <= {TypeKind.INT, TypeKind.FLOAT}
        self._depends_on_launch_control = any(op.name == "ttng.clc_is_canceled" for op in sliced_kernel.slice.live_ops)
        self._results_by_signature = LRUCache[bytes, _ReplayResult](_MAX_CACHE_ENTRIES)
        self._results_by_launch = LRUCache[object, CheckResult](_MAX_CACHE_ENTRIES)

    def check_shared_memory(self, arguments: Sequence[Any], grid: Grid) -> CheckResult:
        if self.classifier.reads_memory or not self._depends_only_on_scalars:
            return self._check_uncached(arguments, grid)
        key = (grid, *(arguments[index] for index in self._control_parameters))
        if key not in self._results_by_launch:
            self._results_by_launch[key] = self._check_uncached(arguments, grid)
        return self._results_by_launch[key]

    def _check_uncached(self, arguments: Sequence[Any], grid: Grid) -> CheckResult:
        context, budget = ExecutionContext(self.sliced_kernel, arguments, grid), AccessBudget()
        results: list[tuple[ProgramClass, _ReplayResult]] = []
        if self.classifier.can_classify:
            classes = self.classifier.classify_programs(context.argument_values, grid, context.memory)
            if uncached_ids := [
                program_class.representative
                for program_class in classes
                if program_class.signature not in self._results_by_signature
            ]:
                budget.min_access_count = self.classifier.compute_min_access_count(
                    context.argument_values, grid, context.memory, uncached_ids
                )
            for program_class in classes:
                cached_result = self._results_by_signature.get(program_class.signature)
                result = cached_result or self._replay_programs(context, [program_class.representative], budget)[0]
                if not result.unchecked_reason:  # Do not cache a partial result: another launch may have enough budget.
                    self._results_by_signature[program_class.signature] = result
                results.append((program_class, result))
        else:
            program_ids = list(iter_program_ids(grid))
            budget.min_access_count = self.classifier.compute_min_access_count(
                context.argument_values, grid, context.memory, program_ids
            )
            results += zip(
                (ProgramClass(b"", program_id, 1) for program_id in program_ids),
                self._replay_programs(context, program_ids, budget),
                strict=True,
            )
        self.total_cost.access_count += budget.access_count
        self.total_cost.comparison_count += budget.comparison_count
        findings = [
            finding for program_class, result in results for finding in self._build_findings(result, program_class)
        ]
        unchecked_items = [
            build_unchecked_item(self.kernel, reason)
            for reason in dict.fromkeys(result.unchecked_reason for _, result in results)
            if reason
        ]
        if self._depends_on_launch_control:
            unchecked_items.append(build_unchecked_item(self.kernel, _LAUNCH_CONTROL_REASON))
        return [*findings, *unchecked_items], any(result.is_fatal for _, result in results)

    def _replay_programs(
        self, context: ExecutionContext, program_ids: Sequence[Grid], budget: AccessBudget
    ) -> list[_ReplayResult]:
        replays = [ReplayState(self.buffers, self.alias_rows, self.kernel.is_gluon, budget) for _ in program_ids]
        failed_indices, unchecked_reason = context.run_replays(replays, program_ids)
        return [
            _ReplayResult(list(replay.hazards.values()), index in failed_indices, unchecked_reason)
            for index, replay in enumerate(replays)
        ]

    def _build_findings(self, result: _ReplayResult, program_class: ProgramClass) -> Iterable[Finding]:
        """Return one finding for each fault, even if several blocks or pipeline stages repeat it."""
        findings_by_identity: dict[object, Finding] = {}
        for finding in (self._build_finding(hazard, program_class) for hazard in result.hazards):
            findings_by_identity.setdefault(finding.identity, finding)
        return findings_by_identity.values()

    def _build_finding(self, hazard: Hazard, program_class: ProgramClass) -> Finding:
        def build_access(event: Event) -> Access:
            assert isinstance(event.site, Op)
            file, line = self.kernel.get_source_line(event.site, self.module) or (None, None)
            location = (
                (event.region.buffer.name, event.region.stage_indices or None)
                if isinstance(event.region, Region)
                else ()
            )
            return Access(file, line, event.action, program_class.representative, *location)

        accesses = tuple(map(build_access, hazard.events))
        return Finding(
            hazard.kind, hazard.severity, self.kernel.name, hazard.message, accesses, program_class.program_count
        )


def build_unchecked_item(kernel: Kernel, reason: str) -> UncheckedItem:
    return UncheckedItem(kernel.name, f"shared memory: {reason}")
