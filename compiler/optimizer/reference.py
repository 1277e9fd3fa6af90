"""The labeled copy of a plain kernel, against which each variant is verified."""

import functools
from typing import Any

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.subprocess_compile import compile_in_subprocesses
from tritonkit.compiler.compat.ttir import disable_pipelining, lower_ttir, read_ttir
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.printer import clone_module, to_text
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.optimizer.alignment import Divisors, declare_divisors, remove_hints
from tritonkit.compiler.optimizer.evaluation_order import restore_evaluation_order
from tritonkit.compiler.optimizer.fma_operands import find_rounding_pattern
from tritonkit.compiler.optimizer.labels import add_labels, compute_labeled_costs
from tritonkit.compiler.optimizer.reduced_products import (
    ReducedProduct,
    RoundingPattern,
    find_reduced_products,
    restore_reduced_products,
)
from tritonkit.compiler.optimizer.rounding import (
    Profile,
    RoundingSite,
    compute_profile,
    find_rounding_sites,
    is_site_preserved,
)
from tritonkit.compiler.optimizer.thread_mapping import insert_barriers, require_thread_independence


def compile_module(kernel: Kernel, module: Module) -> Any:
    """Compile `module`, a modified copy of `kernel`. Raise `UnsupportedKernel` if the compiler fails."""
    (compiled,) = compile_in_subprocesses(kernel, [module])
    if isinstance(compiled, str):
        raise UnsupportedKernel(compiled)
    return compiled


class Reference:
    """The labeled IR and machine code of `kernel`, whose costs are `costs`. Each is built on first use."""

    def __init__(self, kernel: Kernel, costs: Costs) -> None:
        self._kernel, self._costs = kernel, costs
        self._has_ttir = "ttir" in kernel.compiled.asm

    @functools.cached_property
    def ttir(self) -> Module:
        module = read_ttir(self._kernel)
        add_labels(module)
        return module

    @functools.cached_property
    def ttgir(self) -> Module:
        """The kernel's TTGIR, with the same ops in the same order, but labeled."""
        if not self._has_ttir:
            add_labels(module := self._kernel.read_module())
            return module
        module, target = lower_ttir(self._kernel, self.ttir), self._kernel.compiled.metadata.target
        texts = [to_text(module), self._kernel.compiled.asm["ttgir"]]
        if len({mlir.to_custom_form(text, target, locations=False) for text in texts}) > 1:
            raise UnsupportedKernel("its TTGIR was not compiled from its TTIR by Triton's default passes")
        return module

    @property
    def _source_module(self) -> Module:
        """The module in which the labels were assigned."""
        return self.ttir if self._has_ttir else self.ttgir

    @functools.cached_property
    def _rounding_sites(self) -> list[RoundingSite]:
        return find_rounding_sites(self._source_module)

    @functools.cached_property
    def _compiled(self) -> Any:
        return compile_module(self._kernel, self.ttgir)

    @functools.cached_property
    def _profile(self) -> Profile:
        costs = compute_labeled_costs(self._kernel, self._compiled)
        if sorted(each.name for each in costs.instructions) != sorted(each.name for each in self._costs.instructions):
            raise UnsupportedKernel("compiling it again gives other machine code")
        return compute_profile(costs)

    @functools.cached_property
    def _rounding_patterns(self) -> dict[ReducedProduct, RoundingPattern]:
        """The sums of products that the kernel contracts in a known way."""
        return {
            reduction: pattern
            for reduction in find_reduced_products(self._kernel, self.ttgir)
            if (pattern := find_rounding_pattern(self._compiled, self._profile, reduction))
        }

    def build_aligned_module(self, divisors: Divisors, *, may_alias: bool, pipelines: bool = True) -> Module:
        """Return labeled TTGIR whose layouts exploit `divisors`. It still needs `find_rounding_change`."""
        require_thread_independence(self.ttir)
        module = clone_module(self.ttir)
        declare_divisors(module, divisors)
        remove_hints(module)
        insert_barriers(module, may_alias=may_alias)
        if not pipelines:
            disable_pipelining(module.top.walk())
        module = lower_ttir(self._kernel, module)
        restore_evaluation_order(module, self.ttgir)
        restore_reduced_products(module, self._rounding_patterns)
        return module

    def build_widened_module(self, divisors: Divisors) -> Module:
        """Return labeled TTGIR with the plain layouts, in which `divisors` merge a thread's adjacent accesses."""
        require_thread_independence(self.ttir)
        module = clone_module(self.ttgir)
        declare_divisors(module, divisors)
        remove_hints(module)
        return module

    def find_rounding_change(self, compiled: Any) -> str | None:
        """Return why the labeled variant `compiled` may round differently from the kernel, or None if it cannot."""
        if not self._rounding_sites:
            return None
        try:
            plain_profile = self._profile
        except UnsupportedKernel as error:
            return str(error)
        profile = compute_profile(compute_labeled_costs(self._kernel, compiled))
        verified_labels = {
            label
            for reduction, pattern in self._rounding_patterns.items()
            if find_rounding_pattern(compiled, profile, reduction) == pattern
            for label in reduction.labels
        }
        for site in self._rounding_sites:
            if not is_site_preserved(site, plain_profile, profile, verified_labels):
                line = self._kernel.get_source_line(site.op, self._source_module)
                return f"{site.op.name}{f' on line {line.line}' if line else ''} may be rounded differently"
        return None
