"""The result of optimizing one launch, in a form that can be sent to another process and applied to later launches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tritonkit.compiler.compat.arguments import get_argument_address
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.codegen import compile_function, format_tuple
from tritonkit.compiler.compat.kernel import Grid, Launch
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.ir.nodes import get_argument_attributes
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.isa.report import VariantEntry
from tritonkit.compiler.optimizer.alignment import DIVISIBILITY, MAX_DIVISOR
from tritonkit.compiler.optimizer.guard_codegen import LaunchGuard
from tritonkit.compiler.optimizer.kernel_optimizer import KernelOptimizer, get_kernel_optimizer
from tritonkit.compiler.optimizer.listing_collector import build_variant_entry
from tritonkit.compiler.optimizer.options import Options


class KernelGuards(NamedTuple):
    """Functions of a launch's `grid` and `args`, which are the same for all variants of a kernel."""

    compute_key: Callable[[Grid, Sequence[Any]], tuple[Any, ...]]
    """Returns all that the selection depends on: the grid, aliasing, the integers and the pointers' low bits."""
    classify_launch: Callable[[Grid, Sequence[Any], tuple[Any, ...]], tuple[Sequence[Any], Any, tuple[int, ...]]]
    """Also takes the key. Returns the arguments for a `LaunchGuard`, the alignment class and the size class."""


class Selection(NamedTuple):
    """The variant for all launches in `alignment_class` for which `evaluate_guard` returns `valid_mask`."""

    guards: KernelGuards
    alignment_class: Any
    evaluate_guard: LaunchGuard
    valid_mask: int
    binary_hash: str  # That of the plain kernel if there is no better variant.
    binary_files: dict[str, str]  # In Triton's disk cache.
    entry: VariantEntry


@cache_per_kernel
def _compile_guards(optimizer: KernelOptimizer) -> KernelGuards:
    function, signature, analysis = optimizer.kernel.module.kernel, optimizer.kernel.signature, optimizer.analysis
    parameters, integers, low_bits = function.get_body().args, [], []
    indices = signature.argument_indices or range(len(parameters))
    for index, value, attributes in zip(indices, parameters, get_argument_attributes(function), strict=True):
        if value.type.kind is Kind.INT:
            integers.append(f"int(arguments[{index}])")
        elif analysis and value.type.kind is Kind.POINTER and DIVISIBILITY not in attributes:
            low_bits.append(f"get_address(arguments[{index}]) % {MAX_DIVISOR}")
    namespace: dict[str, Any] = {"get_address": get_argument_address, "flatten": signature.flatten_arguments}
    if analysis:
        namespace |= {"read_divisors": analysis.read_divisors, "may_alias": optimizer.may_alias}
    prologue = ["arguments = flatten(arguments)"] * (signature.argument_indices is None)
    key = format_tuple(["grid", "may_alias(arguments)" if analysis else "False", *integers, *low_bits])
    # The sizes in a class differ by less than a factor of 4.
    sizes = ["(grid[0] * grid[1] * grid[2])", *(f"key[{index + 2}]" for index in range(len(integers)))]
    size_class = format_tuple(f"{size}.bit_length() >> 1" for size in sizes)
    classes = f"arguments, {'(read_divisors(arguments), key[1])' if analysis else None}, {size_class}"
    return KernelGuards(
        compile_function("grid, arguments", [*prologue, f"return {key}"], namespace),
        compile_function("grid, arguments, key", [*prologue, f"return {classes}"], namespace),
    )


def select_variant(launch: Launch, options: Options) -> Selection | str:
    """Return the selection for `launch`, compiling it if necessary, or the reason why its kernel is not optimized."""
    if isinstance(optimizer := get_kernel_optimizer(launch.kernel, options), str):
        return optimizer
    try:
        guards, grid, args = _compile_guards(optimizer), launch.grid, launch.args
        arguments, alignment_class, _ = guards.classify_launch(grid, args, guards.compute_key(grid, args))
        guard, variant = optimizer.select_layouts(launch).selector.guard, optimizer.select_variant(launch)
        entry = build_variant_entry(launch, optimizer.plain.costs, variant)
        binary = variant.compiled.hash, variant.compiled.metadata_group
        return Selection(guards, alignment_class, guard, guard(arguments, grid), *binary, entry)
    except Exception as error:
        return describe_error(error)
