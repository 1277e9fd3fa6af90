"""Records the machine code that the optimizer selects for each launch, for `tritonkit isa` and `optimize`."""

import threading
from collections.abc import Callable

from tritonkit.compiler.analysis.integer.expressions import MAX_SIZE
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.executor.executor import execute_plain
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.isa.report import KernelListing, LaunchAssumption, VariantEntry
from tritonkit.compiler.optimizer.assumptions import AssumptionKind
from tritonkit.compiler.optimizer.cost_model import count_hot_instructions
from tritonkit.compiler.optimizer.kernel_optimizer import get_kernel_optimizer
from tritonkit.compiler.optimizer.options import Options
from tritonkit.compiler.optimizer.variant_selector import Candidate


def _describe_assumptions(launch: Launch, variant: Candidate) -> list[LaunchAssumption]:
    if not variant.rewrite or not variant.rewrite.assumptions:
        return []
    kernel, assumptions = launch.kernel, sorted(variant.rewrite.assumptions, key=lambda assumption: assumption.op_index)
    parameter_names = kernel.get_parameter_names(launch.args)
    size_names = dict.fromkeys(
        [
            *(
                parameter_names[index]
                for index in sorted({index for assumption in assumptions for index in assumption.bounded_parameters})
            ),
            "the grid",
        ]
    )
    size_bounds = LaunchAssumption(f"between 0 and {MAX_SIZE:,}: {', '.join(size_names)}", None)
    return [
        size_bounds,
        *dict.fromkeys(
            LaunchAssumption(
                assumption.kind.value,
                kernel.get_source_line(variant.rewrite.original_ops[assumption.op_index], variant.rewrite.module),
            )
            for assumption in assumptions
        ),
    ]


def build_variant_entry(launch: Launch, plain: Costs, variant: Candidate) -> VariantEntry:
    kernel, rewrite = launch.kernel, variant.rewrite
    alignment = {kernel.get_parameter_names(launch.args)[index]: divisor for index, divisor in variant.divisors}
    divisibilities = [LaunchAssumption(f"{name} is a multiple of {each}", None) for name, each in alignment.items()]
    edge_masks = [kernel.get_source_line(op, rewrite.module) for op in rewrite.edge_masks] if rewrite else []
    return VariantEntry(
        kernel.name,
        kernel.constants,
        kernel.configuration,
        plain,
        variant.costs if variant.is_variant else None,
        divisibilities + _describe_assumptions(launch, variant),
        rewrite.scalar_predicate_count if rewrite else 0,
        variant.rejections,
        (count_hot_instructions(plain, plain), count_hot_instructions(variant.interior_costs, plain)),
        alignment,
        list(dict.fromkeys(edge_masks)),
        bool(rewrite and any(each.kind is AssumptionKind.OFFSETS_IN_RANGE for each in rewrite.assumptions)),
    )


class ListingCollector:
    """Adds each launch to `report`. With `should_execute`, it also runs the plain kernel on the executor."""

    def __init__(self, report: KernelListing, options: Options, should_execute: bool) -> None:
        self._report, self._options, self._should_execute = report, options, should_execute
        self._entries: dict[tuple[Kernel, object], VariantEntry] = {}
        self._lock = threading.RLock()

    def launch(self, launch: Launch) -> None:
        with self._lock:
            self._record_launch(launch)
            if self._should_execute:
                execute_plain(launch)

    def report_unchecked(self, kernel_name: str, reason: str) -> None:
        self._report.unread[kernel_name] = reason

    def run_trial(self, candidate: Callable[[], None]) -> bool:
        """Record the autotuning `candidate` without executing it. Return False, so that it is not timed."""
        with self._lock:
            should_execute, self._should_execute = self._should_execute, False
            try:
                candidate()
            finally:
                self._should_execute = should_execute
        return False

    def _record_launch(self, launch: Launch) -> None:
        kernel, optimizer = launch.kernel, get_kernel_optimizer(launch.kernel, self._options)
        if isinstance(optimizer, str):
            self.report_unchecked(kernel.name, optimizer)
            return
        variant = optimizer.select_variant(launch)
        if (key := (kernel, variant.compiled)) not in self._entries:
            self._entries[key] = build_variant_entry(launch, optimizer.plain.costs, variant)
            self._report.entries.append(self._entries[key])
        self._entries[key].launch_count += 1
