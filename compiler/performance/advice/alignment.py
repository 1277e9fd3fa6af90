"""Finds the arguments and loaded values whose unknown alignment keeps an access from being vectorized."""

from collections.abc import Collection

from tritonkit.compiler.analysis.axis_info import compute_axis_info
from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.ir.nodes import Value, get_argument_attributes
from tritonkit.compiler.ir.ops import MemoryOp, OpView, Trait
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.ir.syntax import format_dictionary
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.performance.accesses import AccessSite
from tritonkit.compiler.performance.hardware import MAX_VECTOR_BYTES
from tritonkit.compiler.performance.kernel_model import KernelModel

_ALIGNED = {"tt.divisibility": f"{MAX_VECTOR_BYTES} : i32"}


def _get_provable_bytes(model: KernelModel, site: AccessSite, aligned_values: Collection[Value]) -> int:
    """Return the vector size that Triton could prove for `site` if `aligned_values` were multiples of 16."""
    module, parameters = clone_module(model.module), model.module.kernel.get_body().args
    copies = dict(zip(model.ops, module.top.walk(), strict=True))
    attributes = get_argument_attributes(module.kernel)
    for value in aligned_values:
        (copies[value.producer].attributes if value.producer else attributes[parameters.index(value)]).update(_ALIGNED)
    module.kernel.properties["arg_attrs"] = f"[{', '.join(f'{{{format_dictionary(entry)}}}' for entry in attributes)}]"
    infos, access = compute_axis_info(Flow(module)), MemoryOp(copies[site.access.op])

    def get_vector_bytes(dim: int) -> int:
        axis = infos[access.pointer].axes[dim]
        length = min(axis.contiguity, infos[access.mask].axes[dim].constancy) if access.mask else axis.contiguity
        return min(length * site.itemsize, axis.divisibility, site.max_vector_bytes)

    # Triton orders a layout by the contiguity that it can prove, so alignment may select another dimension.
    dims = [site.fastest_dim] if model.kernel.is_gluon else range(len(access.pointer.type.shape))
    return max(map(get_vector_bytes, dims))


def _find_integer_sources(model: KernelModel, site: AccessSite) -> list[Value]:
    """Return the integer and pointer arguments and loaded values on which the addresses or mask of `site` depend."""
    dependencies = model.flow.find_dependencies(OpView(site.access.op).get_values("pointer", "mask"))
    loaded_values = [op.result for op in model.ops if op.has_trait(Trait.LOAD)]
    return [
        value
        for value in (*model.module.kernel.get_body().args, *loaded_values)
        if value in dependencies and value.type.element.kind in (Kind.INT, Kind.POINTER)
    ]


@cache_per_kernel
def compute_aligned_vector_bytes(model: KernelModel, site: AccessSite) -> int:
    """Return the vector size that Triton could prove for `site` if every argument and loaded value were aligned."""
    return _get_provable_bytes(model, site, _find_integer_sources(model, site))


@cache_per_kernel
def find_unaligned_values(model: KernelModel, site: AccessSite) -> list[Value] | None:
    """Return a minimal set of values whose alignment would give `site` the widest vectors that any alignment does.

    The set is empty if the layout limits the width instead. Return None if no alignment helps.
    """
    if (best_bytes := compute_aligned_vector_bytes(model, site)) <= site.vector_bytes:
        return None
    values = _find_integer_sources(model, site)
    for candidate in values[:]:
        others = [value for value in values if value is not candidate]
        if _get_provable_bytes(model, site, others) == best_bytes:
            values = others
    return values
