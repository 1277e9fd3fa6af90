"""Finds the divisibility of arguments that widens a kernel's global accesses, and declares it in the TTIR.

Triton records only whether an argument is a multiple of 16. With a row stride of 2,056 half-precision elements it
therefore loads 2 bytes at a time, although every row starts at a multiple of 16 bytes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tritonkit.compiler.analysis.axis_info import compute_axis_info
from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import PointerAccess, find_accesses
from tritonkit.compiler.compat.arguments import get_argument_address
from tritonkit.compiler.compat.codegen import compile_function
from tritonkit.compiler.ir.nodes import Module, get_argument_attributes
from tritonkit.compiler.ir.syntax import format_dictionary
from tritonkit.compiler.ir.types import Kind

MAX_DIVISOR = 16  # Also the size of the widest access, in bytes.
DIVISIBILITY = "tt.divisibility"
_HINTS = (DIVISIBILITY, "tt.contiguity", "tt.constancy")

Divisors = tuple[tuple[int, int], ...]
"""Pairs of a parameter's index and a power of two that divides its value. For a pointer, that is in bytes."""


def declare_divisors(module: Module, divisors: Divisors) -> None:
    attributes = get_argument_attributes(module.kernel)
    for index, divisor in divisors:
        attributes[index][DIVISIBILITY] = f"{divisor} : i32"
    module.kernel.properties["arg_attrs"] = f"[{', '.join(f'{{{format_dictionary(each)}}}' for each in attributes)}]"


def remove_hints(module: Module) -> None:
    """Remove `tl.multiple_of` and similar hints. A false one may be harmless only while accesses are scalar."""
    for op in module.top.walk():
        op.attributes = {key: value for key, value in op.attributes.items() if key not in _HINTS}


class AlignmentAnalysis:
    """Relates the divisibility of the parameters of the TTIR `module` to the widths of its accesses.

    `read_divisors` is the guard: it returns the divisors that Triton does not know. `argument_indices` maps each
    parameter to its index in the guard's arguments.
    """

    def __init__(self, module: Module, thread_count: int, argument_indices: Sequence[int]) -> None:
        self._module, self._flow, self._thread_count = module, Flow(module), thread_count
        self._accesses = [
            access
            for access in find_accesses(module)
            if isinstance(access, PointerAccess) and access.pointer.type.shape
        ]
        self._plain_widths = self._compute_widths((), trust_hints=True)
        operands = [value for access in self._accesses for value in (access.pointer, access.mask) if value]
        inputs = self._flow.find_dependencies(operands)
        parameters = zip(module.kernel.get_body().args, get_argument_attributes(module.kernel), strict=True)
        readers = [
            (index, "get_address" if value.type.has_pointers else "int")
            for index, (value, attributes) in enumerate(parameters)
            if value in inputs
            and DIVISIBILITY not in attributes
            and value.type.kind in (Kind.INT, Kind.POINTER)
            and value.type.bits > 1
        ]
        best_case = tuple((index, MAX_DIVISOR) for index, _ in readers)
        self.can_widen = bool(best_case) and self._is_improvement(self._compute_widths(best_case))
        lines = [f"v{index} = {read}(arguments[{argument_indices[index]}]) | {MAX_DIVISOR}" for index, read in readers]
        lines.append(f"return ({''.join(f'({index}, v{index} & -v{index}),' for index, _ in readers)})")
        self.read_divisors: Callable[[Sequence[Any]], Divisors] = compile_function(
            "arguments", lines, {"get_address": get_argument_address}
        )

    def minimize_divisors(self, divisors: Divisors) -> Divisors:
        """Return the least divisors that give the same widths, so that launches share variants. Empty if none grows."""
        widths, minimal = self._compute_widths(divisors), dict(divisors)
        if not self._is_improvement(widths):
            return ()
        for index, divisor in divisors:
            smaller_divisors = (1 << exponent for exponent in range(divisor.bit_length() - 1))
            minimal[index] = next(
                (
                    smaller
                    for smaller in smaller_divisors
                    if self._compute_widths(tuple((minimal | {index: smaller}).items())) == widths
                ),
                divisor,
            )
        return tuple((index, divisor) for index, divisor in minimal.items() if divisor > 1)

    def _is_improvement(self, widths: list[int]) -> bool:
        return any(width > plain for width, plain in zip(widths, self._plain_widths, strict=True))

    def _compute_widths(self, divisors: Divisors, *, trust_hints: bool = False) -> list[int]:
        """Return how many elements one instruction of each access can transfer, given `divisors`."""
        original_properties = dict(self._module.kernel.properties)
        declare_divisors(self._module, divisors)
        infos = compute_axis_info(self._flow, trust_hints=trust_hints)
        self._module.kernel.properties = original_properties

        def compute_width(access: PointerAccess) -> int:
            dim, axis = max(enumerate(infos[access.pointer].axes), key=lambda pair: pair[1].contiguity)
            width = min(
                axis.contiguity,
                min(axis.divisibility, MAX_DIVISOR) // access.element_type.itemsize,
                access.pointer.type.element_count // self._thread_count,
                infos[access.mask].axes[dim].constancy if access.mask else MAX_DIVISOR,
            )
            return max(width, 1)

        return list(map(compute_width, self._accesses))
