"""Selects, for each launch, the cheapest variant of its kernel whose assumptions hold."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonkit.compiler.amd.predicates import make_predicates_scalar
from tritonkit.compiler.compat.disassembly import is_amd
from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch
from tritonkit.compiler.compat.subprocess_compile import compile_in_subprocesses
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.isa.amdgcn import SIMD_COUNT
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.isa.machine_code import compute_costs
from tritonkit.compiler.optimizer.alignment import Divisors
from tritonkit.compiler.optimizer.assumptions import (
    Assumption,
    AssumptionKind,
    advance_base_pointers,
    find_assumptions,
    fold_comparisons,
    insert_llvm_assumptions,
)
from tritonkit.compiler.optimizer.cost_model import (
    estimate_dynamic_instruction_count,
    get_rejection_reason,
    remove_edge_code,
)
from tritonkit.compiler.optimizer.fma_contraction import fence_products, has_loop_carried_product
from tritonkit.compiler.optimizer.guard_codegen import compile_launch_guard
from tritonkit.compiler.optimizer.interior_tiles import split_interior_tiles
from tritonkit.compiler.optimizer.labels import compute_labeled_costs
from tritonkit.compiler.optimizer.options import Options
from tritonkit.compiler.optimizer.reference import Reference

MAX_VARIANTS = 8  # Per kernel and alignment, including the sets of assumptions that gave no improvement.
_MAX_CACHED_SELECTIONS = 4096


class Rewrite(NamedTuple):
    """A rewritten copy of a kernel's module, and what was applied to it."""

    module: Module
    original_ops: list[Op]  # In walk order before the rewrite, as `Assumption.op_index` counts them.
    assumptions: tuple[Assumption, ...]
    has_llvm_assumptions: bool  # Whether `insert_llvm_assumptions` was applied.
    scalar_predicate_count: int
    edge_masks: tuple[Op, ...] = ()  # The comparisons that only edge tiles evaluate.


class Candidate(NamedTuple):
    """Machine code that a launch can run: the plain kernel or a variant."""

    compiled: Any
    costs: Costs
    interior_costs: Costs  # Without the code for edge tiles.
    rewrite: Rewrite | None = None  # None unless the TTGIR was rewritten.
    rejections: tuple[str, ...] = ()  # Why no better variant replaced this one.
    divisors: Divisors = ()  # Empty for the plain layouts.

    @property
    def is_variant(self) -> bool:
        return bool(self.rewrite or self.divisors)


def rewrite_kernel(
    kernel: Kernel,
    assumptions: list[Assumption],
    *,
    use_llvm_assumptions: bool,
    scalar_predicates: bool,
    labeled_module: Module | None = None,
    splits_tiles: bool = False,
) -> Rewrite:
    """Return a copy of `kernel` that exploits `assumptions`. Those about loops need `use_llvm_assumptions`.

    `labeled_module` is the kernel's TTGIR with labels, which the comparison of machine code and `splits_tiles` need.
    """
    module = clone_module(labeled_module) if labeled_module else kernel.read_module()
    applied = tuple(
        assumption
        for assumption in assumptions
        if use_llvm_assumptions or assumption.kind is not AssumptionKind.LOOP_RUNS
    )
    ops, allows_contraction = list(module.top.walk()), kernel.options["enable_fp_fusion"]
    if use_llvm_assumptions:
        insert_llvm_assumptions(module, ops, applied)
    advance_base_pointers(ops, applied)
    constants = fold_comparisons(module, ops, applied)
    if allows_contraction:
        fence_products(module, constants)
    edge_masks = split_interior_tiles(module, allows_contraction=allows_contraction) if splits_tiles else []
    predicate_count = make_predicates_scalar(module) if scalar_predicates else 0
    return Rewrite(module, ops, applied, use_llvm_assumptions, predicate_count, tuple(edge_masks))


class VariantSelector:
    """The assumptions of one kernel, and the variants compiled so far.

    A set of assumptions is a bit mask over `assumptions`. `evaluate_guard` returns the set that holds for a launch, and
    `variants` is keyed by the set that each variant requires. If `kernel` was compiled for an alignment, `base` is its
    candidate and `reference` is that of the original kernel.
    """

    def __init__(
        self, kernel: Kernel, options: Options, base: Candidate | None = None, reference: Reference | None = None
    ) -> None:
        self.kernel, self.module = kernel, kernel.read_module()
        costs = base.costs if base else compute_costs(kernel, kernel.compiled)
        self.plain = base or Candidate(kernel.compiled, costs, costs)
        self.reference = reference or Reference(kernel, costs)
        self._splits_tiles = options.interior_tiles and not kernel.is_gluon
        self._allows_contraction = kernel.options["enable_fp_fusion"]
        kinds = set(AssumptionKind) if options.launch_facts else set()
        self.assumptions = find_assumptions(
            self.module,
            allows_contraction=self._allows_contraction,
            argument_indices=kernel.signature.argument_indices,
            kinds=kinds if options.invariant_offsets else kinds - {AssumptionKind.OFFSETS_IN_RANGE},
        )
        self.variants: dict[int, Candidate] = {}
        # It takes flattened arguments if the kernel has nested ones.
        self.guard = compile_launch_guard([assumption.preconditions for assumption in self.assumptions])
        has_readfirstlane = any(instruction.is_readfirstlane for instruction in self.plain.costs.instructions)
        self._rewrites_predicates = (
            options.scalar_predicates and has_readfirstlane and make_predicates_scalar(kernel.read_module()) > 0
        )
        self._selection_cache: dict[int, Candidate] = {}
        self._lock = threading.Lock()

    def evaluate_guard(self, args: Sequence[Any], grid: Grid) -> int:
        signature = self.kernel.signature
        return self.guard(signature.flatten_arguments(args) if signature.argument_indices is None else args, grid)

    def get_assumptions(self, valid_mask: int) -> list[Assumption]:
        return [assumption for bit, assumption in enumerate(self.assumptions) if valid_mask >> bit & 1]

    def select_variant(self, launch: Launch) -> Candidate:
        valid_mask = self.evaluate_guard(launch.args, launch.grid)
        return self._selection_cache.get(valid_mask) or self._select_uncached(valid_mask)

    def _get_or_build_variant(self, valid_mask: int) -> Candidate:
        if valid_mask not in self.variants and len(self.variants) < MAX_VARIANTS:
            try:
                self.variants[valid_mask] = self._build_variant(self.get_assumptions(valid_mask))
            except Exception as error:
                self.variants[valid_mask] = self.plain._replace(rejections=(describe_error(error),))
        return self.variants.get(valid_mask) or self.plain._replace(
            rejections=(f"the kernel has reached the limit of {MAX_VARIANTS} variants",)
        )

    def _select_uncached(self, valid_mask: int) -> Candidate:
        with self._lock:
            exact_match = self._get_or_build_variant(valid_mask)
            if self._rewrites_predicates and not exact_match.rewrite:
                self._get_or_build_variant(0)  # Scalar predicates need no assumptions.
            applicable = [
                exact_match,
                *(
                    candidate
                    for required_mask, candidate in self.variants.items()
                    if required_mask & valid_mask == required_mask
                ),
            ]
            if len(self._selection_cache) > _MAX_CACHED_SELECTIONS:
                self._selection_cache = {}
            candidate = self._selection_cache[valid_mask] = min(applicable, key=self._estimate_cost)
            return candidate

    def _estimate_cost(self, candidate: Candidate) -> float:
        return estimate_dynamic_instruction_count(candidate.interior_costs, self.plain.costs)

    def _rewrite_labeled(
        self, assumptions: list[Assumption], *, use_llvm_assumptions: bool, splits_tiles: bool
    ) -> Rewrite:
        return rewrite_kernel(
            self.kernel,
            assumptions,
            use_llvm_assumptions=use_llvm_assumptions,
            scalar_predicates=self._rewrites_predicates,
            labeled_module=self.module if self.plain.divisors else self.reference.ttgir,
            splits_tiles=splits_tiles,
        )

    def build_interior_rewrite(self, assumptions: list[Assumption]) -> Rewrite | None:
        """Return the rewrite that separates interior tiles, or None if `assumptions` leave no mask for it to remove."""
        rewrite = self._rewrite_labeled(assumptions, use_llvm_assumptions=False, splits_tiles=True)
        return rewrite if rewrite.edge_masks else None

    def _build_rewrites(self, assumptions: list[Assumption]) -> list[Rewrite]:
        """Return the rewrites with and without `llvm.assume`, which shortens loop setup but may cause unrolling."""
        can_use_llvm_assumptions = assumptions and not (
            self._allows_contraction and has_loop_carried_product(self.module)
        )
        modes = (False, True) if can_use_llvm_assumptions else (False,)
        rewrites = (self._rewrite_labeled(assumptions, use_llvm_assumptions=mode, splits_tiles=False) for mode in modes)
        return [rewrite for rewrite in rewrites if rewrite.assumptions or rewrite.scalar_predicate_count]

    def _compile_rewrites(self, rewrites: list[Rewrite], rejections: list[str], **options: int) -> list[Candidate]:
        """Compile `rewrites` with the compiler `options`. Append the message of each failure to `rejections`."""
        results = compile_in_subprocesses(self.kernel, [rewrite.module for rewrite in rewrites], **options)
        rejections += [result for result in results if isinstance(result, str)]
        pairs = zip(results, rewrites, strict=True)
        return [
            self._build_candidate(compiled, rewrite) for compiled, rewrite in pairs if not isinstance(compiled, str)
        ]

    def _build_candidate(self, compiled: Any, rewrite: Rewrite) -> Candidate:
        costs = compute_costs(self.kernel, compiled)
        interior_costs = remove_edge_code(compute_labeled_costs(self.kernel, compiled)) if rewrite.edge_masks else costs
        return Candidate(compiled, costs, interior_costs, rewrite, divisors=self.plain.divisors)

    def _find_rejection_reason(self, candidate: Candidate) -> str | None:
        if reason := get_rejection_reason(self.plain.costs, candidate.interior_costs):
            return reason
        # Unrolling alone lowers the count per element, but a loop with few iterations runs only the remainder.
        rewrite = candidate.rewrite
        assert rewrite is not None
        kinds = {assumption.kind for assumption in rewrite.assumptions}
        has_other_gain = candidate.divisors or rewrite.edge_masks or AssumptionKind.OFFSETS_IN_RANGE in kinds
        if not has_other_gain and len(candidate.costs.loop_instructions) > len(self.plain.costs.loop_instructions):
            return "its loops would be unrolled"
        return self.reference.find_rounding_change(candidate.compiled)

    def _build_variant(self, assumptions: list[Assumption]) -> Candidate:
        """Return the cheapest acceptable variant for `assumptions`, or the plain kernel with the rejection reasons."""
        plain, rejections, rewrites = self.plain.costs, list[str](), self._build_rewrites(assumptions)
        try:
            if self._splits_tiles and (interior_rewrite := self.build_interior_rewrite(assumptions)):
                rewrites.append(interior_rewrite)
        except Exception as error:
            rejections.append(describe_error(error))
        candidates = self._compile_rewrites(rewrites, rejections)
        low_occupancy_rewrites = [
            candidate.rewrite
            for candidate in candidates
            if candidate.rewrite and candidate.costs.occupancy < plain.occupancy
        ]
        if low_occupancy_rewrites and is_amd(self.kernel.compiled):
            # `waves_per_eu` makes LLVM limit its register use to reach that occupancy.
            waves_per_eu = -(-plain.occupancy * self.kernel.compiled.metadata.num_warps // SIMD_COUNT)
            candidates += self._compile_rewrites(low_occupancy_rewrites, rejections, waves_per_eu=waves_per_eu)
        accepted = []
        for candidate in sorted(candidates, key=self._estimate_cost):
            if not (reason := self._find_rejection_reason(candidate)):
                accepted.append(candidate)
                break
            rejections.append(reason)
        # Invariant offsets stay in registers throughout the loop, which may be why a candidate was rejected.
        others = [each for each in assumptions if each.kind is not AssumptionKind.OFFSETS_IN_RANGE]
        if rejections and len(others) < len(assumptions):
            fallback = self._build_variant(others)
            accepted += [fallback] * (fallback.rewrite is not None)
            rejections += fallback.rejections
        plain_candidate = self.plain._replace(rejections=tuple(dict.fromkeys(rejections)))
        return min(accepted, key=self._estimate_cost, default=plain_candidate)
