"""Selects the layouts for each launch by the alignment of its arguments, and then a variant with those layouts."""

import threading
from typing import Any, NamedTuple

from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.errors import UnsupportedKernel, describe_error
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.isa.machine_code import compute_costs
from tritonkit.compiler.optimizer.alignment import AlignmentAnalysis, Divisors
from tritonkit.compiler.optimizer.cost_model import (
    estimate_dynamic_instruction_count,
    get_mean_access_width,
    get_rejection_reason,
)
from tritonkit.compiler.optimizer.options import Options
from tritonkit.compiler.optimizer.reference import compile_module
from tritonkit.compiler.optimizer.thread_mapping import compile_alias_guard
from tritonkit.compiler.optimizer.variant_selector import Candidate, VariantSelector

MAX_ALIGNMENTS = 4  # Per kernel, including those that gave no improvement.
_MAX_ANALYZED_DIVISORS = 128
_MAX_CACHED_SELECTIONS = 4096


class _AlignedKernel(Kernel):
    """A copy of `original` that was compiled with other layouts."""

    def __init__(self, compiled: Any, original: Kernel) -> None:
        super().__init__(compiled)
        compiled.src = original.compiled.src  # A kernel that is compiled from TTGIR has a flat signature.
        self._original = original

    @property
    def options(self) -> dict[str, Any]:
        return self._original.options


class _Selection(NamedTuple):
    selector: VariantSelector
    rejection: str | None = None  # Why the plain layouts are used although wider accesses are possible.


class KernelOptimizer:
    """The variants of one kernel. Each alignment has a `VariantSelector`, and `unaligned` has the plain layouts."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.kernel, self._options = kernel, options
        self.unaligned = VariantSelector(kernel, options)
        self.plain, self._reference = self.unaligned.plain, self.unaligned.reference
        self.alignments: dict[tuple[Divisors, bool], _Selection] = {}
        self.analysis: AlignmentAnalysis | None = None
        self._minimal_divisors: dict[Divisors, Divisors] = {}
        self._selection_cache: dict[tuple[Divisors, bool], _Selection] = {}
        self._lock = threading.Lock()
        self._has_nested_arguments = kernel.signature.argument_indices is None
        metadata = kernel.compiled.metadata
        # A barrier does not order the accesses of a cluster's blocks, between which new layouts may move elements.
        if options.true_alignment and "ttir" in kernel.compiled.asm and metadata.num_ctas == 1:
            ttir = self._reference.ttir
            indices = kernel.signature.argument_indices or range(len(ttir.kernel.get_body().args))
            analysis = AlignmentAnalysis(ttir, metadata.num_warps * metadata.warp_size, indices)
            if analysis.can_widen:
                self.analysis, self.may_alias = analysis, compile_alias_guard(ttir, indices)

    def select_layouts(self, launch: Launch) -> _Selection:
        if not self.analysis:
            return _Selection(self.unaligned)
        arguments = self.kernel.signature.flatten_arguments(launch.args) if self._has_nested_arguments else launch.args
        key = self.analysis.read_divisors(arguments), self.may_alias(arguments)
        return self._selection_cache.get(key) or self._select_uncached(*key)

    def select_variant(self, launch: Launch) -> Candidate:
        selector, rejection = self.select_layouts(launch)
        candidate = selector.select_variant(launch)
        return candidate._replace(rejections=(rejection, *candidate.rejections)) if rejection else candidate

    def _select_uncached(self, divisors: Divisors, may_alias: bool) -> _Selection:
        """Return the cheapest layouts that are valid for `divisors`. Compile the best ones within the limit."""
        assert self.analysis is not None
        with self._lock:
            if divisors not in self._minimal_divisors and len(self._minimal_divisors) < _MAX_ANALYZED_DIVISORS:
                self._minimal_divisors[divisors] = self.analysis.minimize_divisors(divisors)
            key = self._minimal_divisors.get(divisors, ()), may_alias
            if key[0] and key not in self.alignments and len(self.alignments) < MAX_ALIGNMENTS:
                try:
                    self.alignments[key] = _Selection(self._build_selector(*key))
                except Exception as error:
                    reason = f"its accesses were not widened: {describe_error(error)}"
                    self.alignments[key] = _Selection(self.unaligned, reason)
            limit = f"the kernel has reached the limit of {MAX_ALIGNMENTS} alignments" if key[0] else None
            actual_divisors = dict(divisors)
            applicable = [
                self.alignments.get(key) or _Selection(self.unaligned, limit),
                *(
                    selection
                    for (required, allows_aliasing), selection in self.alignments.items()
                    if allows_aliasing >= may_alias and all(actual_divisors[index] >= each for index, each in required)
                ),
            ]
            if len(self._selection_cache) > _MAX_CACHED_SELECTIONS:
                self._selection_cache = {}
            selection = self._selection_cache[divisors, may_alias] = min(
                applicable,
                key=lambda each: estimate_dynamic_instruction_count(each.selector.plain.costs, self.plain.costs),
            )
            return selection

    def _build_selector(self, divisors: Divisors, may_alias: bool) -> VariantSelector:
        """Return the selector for `divisors`. Raise `UnsupportedKernel` unless it is cheaper and bit-identical."""
        try:
            compiled, costs = self._compile_new_layouts(divisors, may_alias)
        except UnsupportedKernel as error:
            compiled = compile_module(self.kernel, self._reference.build_widened_module(divisors))
            costs = compute_costs(self.kernel, compiled)
            is_wider = get_mean_access_width(costs) > get_mean_access_width(self.plain.costs)
            if not is_wider or self._find_rejection_reason(compiled, costs):
                raise error from None
        base = Candidate(compiled, costs, costs, divisors=divisors)
        return VariantSelector(_AlignedKernel(compiled, self.kernel), self._options, base, self._reference)

    def _find_rejection_reason(self, compiled: Any, costs: Costs) -> str | None:
        reason = get_rejection_reason(self.plain.costs, costs, has_new_layouts=True)
        return reason or self._reference.find_rounding_change(compiled)

    def _compile_new_layouts(self, divisors: Divisors, may_alias: bool) -> tuple[Any, Costs]:
        for pipelines in (True, False):
            module = self._reference.build_aligned_module(divisors, may_alias=may_alias, pipelines=pipelines)
            compiled = compile_module(self.kernel, module)
            costs = compute_costs(self.kernel, compiled)
            if not (reason := self._find_rejection_reason(compiled, costs)):
                return compiled, costs
            # Triton pipelines only wide loads, and the buffers for that may take too much shared memory.
            if not (self.plain.costs.loops and costs.shared_bytes > self.plain.costs.shared_bytes):
                break
        raise UnsupportedKernel(reason)


@cache_per_kernel
def get_kernel_optimizer(kernel: Kernel, options: Options) -> KernelOptimizer | str:
    """Return the optimizer of `kernel`, or the reason why the kernel cannot be optimized."""
    try:
        return KernelOptimizer(kernel, options)
    except Exception as error:
        return describe_error(error)
