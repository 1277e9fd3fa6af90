"""Keeps results bit-identical when a mask is removed from a kernel that allows FMA contraction.

In `where(mask, a * b, 0) + c` the product is rounded. Without the `where`, the compiler would contract the
multiplication and the addition into one FMA, which rounds only once. A fence on the product prevents that.
"""

import re
from collections.abc import Iterable, Iterator

from tritonkit.compiler.analysis.dataflow import Flow, find_reachable
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.ir.types import Kind

_FORWARDING_OPS = re.compile(
    r"arith\.(extf|truncf|negf)|math\.absf|tt\.(broadcast|expand_dims|reshape|splat|trans)|ttg\.convert_layout"
)
_NON_PRODUCT_OPS = re.compile(
    r"arith\.(addf|subf|constant|m(ax|in)\w+|[su]itofp)|\w+\.(\w+_)?(load|dot|dot_wait)|ub\.poison"
)
_PTX_REGISTERS = {"f32": "f", "f64": "d"}


def is_float(value: Value) -> bool:
    return value.type.kind is not Kind.MEMDESC and value.type.element.kind is Kind.FLOAT


def find_defining_ops(flow: Flow, value: Value) -> Iterator[Op]:
    """Yield the ops that compute `value`, looking through control flow and `_FORWARDING_OPS`."""

    def get_forwarded_inputs(current: Value) -> list[Value]:
        op = current.producer
        return flow.get_sources(current) or (op.operands if op and _FORWARDING_OPS.fullmatch(op.name) else [])

    return (
        source.producer
        for source in find_reachable([value], get_forwarded_inputs)
        if source.producer and not get_forwarded_inputs(source)
    )


def may_be_product(flow: Flow, value: Value) -> bool:
    """Return whether `value` may be a floating-point product. Division and most math functions lower to one."""
    is_contractible = is_float(value) and value.type.element.bits >= 16
    return is_contractible and not all(_NON_PRODUCT_OPS.fullmatch(op.name) for op in find_defining_ops(flow, value))


def is_amd_module(module: Module) -> bool:
    return module.top.get_string("ttg.target").startswith("hip")


def _find_dependent_float_ops(module: Module, conditions: Iterable[Value]) -> Iterator[Op]:
    """Yield the ops with a float result that use one of `conditions`, or an integer that depends on one."""
    dependent_values = set(conditions)
    for op in module.top.walk():
        if not dependent_values.isdisjoint(op.operands):
            if any(map(is_float, op.results)):
                yield op
            if not op.name.endswith("load"):
                dependent_values.update(result for result in op.results if result.type.element.kind is Kind.INT)


def _get_selecting_ops(op: Op) -> list[Op]:
    """Return the ops whose operands are the alternatives that `op` selects among."""
    if op.has_trait(Trait.IF):
        return [region[0].ops[-1] for region in op.regions]
    return [op] if op.has_trait(Trait.SELECT) else []


def can_fold(flow: Flow, condition: Value) -> bool:
    """Return whether `condition` can be replaced with a constant without changing any rounding.

    It cannot if that may leave a constant factor of 1, whose multiplication the compiler would remove, or a product of
    a type that has no fence.
    """
    for op in _find_dependent_float_ops(flow.module, [condition]):
        if op.name in ("arith.sitofp", "arith.uitofp"):
            return False
        choices = [
            value for selecting_op in _get_selecting_ops(op) for value in selecting_op.operands if is_float(value)
        ]
        if choices and all(value.producer and value.producer.name == "arith.constant" for value in choices):
            return False
        products = [value for value in choices if may_be_product(flow, value)]
        if not is_amd_module(flow.module) and any(value.type.element.text not in _PTX_REGISTERS for value in products):
            return False
    return True


def has_loop_carried_product(module: Module) -> bool:
    """Return whether a loop of `module` may yield a product.

    Unrolling such a loop, or assuming that it runs, would let the compiler contract the product with an addition.
    """
    flow = Flow(module)
    return any(
        may_be_product(flow, value) for op in module.top.walk() if op.has_trait(Trait.FOR) for value in op.results
    )


def _emit_llvm_fence(builder: Builder, value: Value) -> Value:
    properties = {"libname": '""', "libpath": '""', "symbol": quote(f"llvm.arithmetic.fence.{value.type.element}")}
    return builder.emit_value("tt.extern_elementwise", [value], value.type, pure="true", **properties)


def emit_ptx_fence(builder: Builder, value: Value) -> Value:
    """Emit `value` with an explicit rounding mode. ptxas does not see LLVM's fence, but never contracts such an op."""
    type, op = value.type.element.text, value.producer
    is_product = op is not None and op.name == "arith.mulf"
    name, operands = ("mul", op.operands) if op and is_product else ("sub", [value, builder.constant(0, value.type)])
    constraints = "={0},{0},{0}".format(_PTX_REGISTERS[type])
    return builder.inline_asm(f"{name}.rn.{type} $0, $1, $2;", constraints, operands, value.type, pure=True)


def fence_products(module: Module, constants: list[Value]) -> None:
    """Fence the products that a select or a branch yields, if its condition depends on `constants`."""
    flow, emit_fence = Flow(module), _emit_llvm_fence if is_amd_module(module) else emit_ptx_fence
    selecting_ops = [
        selecting_op for op in _find_dependent_float_ops(module, constants) for selecting_op in _get_selecting_ops(op)
    ]
    product_operands = [
        (op, index) for op in selecting_ops for index, value in enumerate(op.operands) if may_be_product(flow, value)
    ]
    for op, index in product_operands:
        op.operands[index] = emit_fence(Builder(op), op.operands[index])
