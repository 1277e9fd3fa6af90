"""The flow of floating-point values between ops, through control flow and through shared and tensor memory."""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.dataflow import Flow, cache_reachable_bits, find_reachable
from tritonkit.compiler.analysis.memory_accesses import AccessKind, TileAccess, get_access
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.executor import translation  # noqa: F401  # Importing it registers the executor's ops.
from tritonkit.compiler.executor.registry import get_implementation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MmaOp, OpView, SourceOp, Trait
from tritonkit.compiler.ir.types import Kind

_ELEMENTWISE_OPS = re.compile(
    r"(arith|math)\.(?!constant|bitcast).*|tt\.(fp_to_fp|clampf|precise_\w+|approx_divf|extern_elementwise)"
)
_FINITE_OPS = re.compile(
    r"arith\.(select|extf|negf|cmp[fi]|m(ax|in)\w+|(and|x?or|add|sub|mul)i|constant)|math\.(absf|ceil|floor)|tt\.clampf"
    r"|tt\.(reduce|scan)\.return"
)
_DOT_OPS = ("tt.dot", "tt.dot_scaled", "ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled")
_BUFFER_WRITES = ("ttg.local_store", "ttg.local_scatter", "ttng.async_shared_store", "ttng.tmem_store")


def is_float(value: Value) -> bool:
    """Return whether `value` is a float, or a tensor of floats in registers."""
    return value.type.kind in (Kind.FLOAT, Kind.TENSOR) and value.type.element.kind is Kind.FLOAT


def is_dot(op: Op) -> bool:
    return op.name in _DOT_OPS


def is_global_read(op: Op) -> bool:
    return (access := get_access(op)) is not None and access.kind is not AccessKind.STORE


def is_in_combiner(op: Op) -> bool:
    """Return whether `op` is in the region of a reduction, a scan or a similar op."""
    return not all(outer.has_trait(Trait.CONTAINER) for outer in op.iter_ancestors())


def evaluate_op(op: Op, *operands: Any) -> Any:
    """Return the result of the elementwise `op` for the NumPy scalars `operands`."""
    with np.errstate(all="ignore"):
        return get_implementation(op).factory(op)(*operands)


def is_elementwise(op: Op) -> bool:
    """Return whether `evaluate_op` supports `op`."""
    if not (_ELEMENTWISE_OPS.fullmatch(op.name) and len(op.results) == 1 and op.operands):
        return False
    try:
        get_implementation(op).factory(op)
    except UnsupportedKernel:
        return False
    return op.result.type.kind in (Kind.INT, Kind.FLOAT, Kind.TENSOR)


def may_create_nonfinite(op: Op) -> bool:
    """Return whether the arithmetic op or reduction `op` can map finite operands to a NaN or an infinity."""
    if op.regions:
        return any(may_create_nonfinite(inner) for inner in op.walk() if inner is not op)
    if op.name in ("arith.sitofp", "arith.uitofp"):
        return op.result.type.element.text == "f16" and op.operands[0].type.element.bits >= 16
    if op.name == "tt.fp_to_fp":  # A conversion to fp8 saturates.
        return 8 < op.result.type.element.bits < op.operands[0].type.element.bits
    return not _FINITE_OPS.fullmatch(op.name)


def is_opaque_arithmetic(op: Op) -> bool:
    """Return whether `op` may create a non-finite value in steps that no test can observe, and is not a dot."""
    is_assembly = op.name == "tt.elementwise_inline_asm"
    is_opaque = is_assembly or (op.regions and not op.has_trait(Trait.CONTAINER)) or _ELEMENTWISE_OPS.fullmatch(op.name)
    return bool(is_opaque) and any(map(is_float, op.results)) and not is_elementwise(op) and may_create_nonfinite(op)


def strip_ops(value: Value, is_stripped: Callable[[Op], bool]) -> Value:
    """Return the value from which a chain of ops that satisfy `is_stripped` computes `value`."""
    while (op := value.producer) and op.operands and is_stripped(op):
        value = op.operands[0]
    return value


def is_rearrangement(op: Op) -> bool:
    return op.has_trait(Trait.SHAPE_ONLY, Trait.LAYOUT_ONLY)


def get_constant(value: Value) -> Any | None:
    """Return the NumPy scalar that every element of `value` equals, or None if it is not such a constant."""
    op = strip_ops(value, is_rearrangement).producer
    if not op or op.name != "arith.constant":
        return None
    try:
        constant = evaluate_op(op)
    except UnsupportedKernel:
        return None
    return None if constant.ndim else constant


def is_nonfinite_constant(value: Value) -> bool:
    return is_float(value) and (constant := get_constant(value)) is not None and not np.isfinite(constant)


def get_accumulator(dot: Op) -> Value:
    return dot.operands[2] if dot.name == "tt.dot_scaled" else MmaOp(dot).accumulator


def get_innermost_loop(op: Op) -> Op | None:
    return next((outer for outer in op.iter_ancestors() if outer.has_trait(Trait.LOOP)), None)


def emit_uncontracted_copy(value: Value, original: Value, flow: Flow) -> Value:
    """Return a value equal to `value`, up to rounding, that a probe can use without affecting FMA contraction.

    The compilers decide from a product's number of uses whether to contract it into an addition, so a probe must not
    add a use. `original` is the value in `flow.module` of which `value` is the copy.
    """
    op, original_op = value.producer, original.producer
    if not op or not original_op or not is_float(value):
        return value
    # LLVM moves a sum through selects that have equal conditions and no other use, and then contracts their operands.
    if op.has_trait(Trait.SHAPE_ONLY, Trait.SELECT) or op.name == "arith.negf":
        sources = [emit_uncontracted_copy(*pair, flow) for pair in zip(op.operands, original_op.operands, strict=True)]
        if all(map(operator.is_, sources, op.operands)):
            return value
        return Builder(op, after=True).emit_value(op.name, sources, value.type, **op.properties)

    def may_add(user: Op) -> bool:
        if user.has_trait(Trait.LAYOUT_ONLY, Trait.SELECT):
            return any(map(may_add, flow.users[user.result]))
        is_known = get_access(user) or is_elementwise(user) or is_dot(user)
        return user.name in ("arith.addf", "arith.subf", "arith.negf") or not is_known

    if op.name not in ("arith.mulf", "arith.divf") or not any(map(may_add, flow.users[original])):
        return value
    builder, (left, right) = Builder(op, after=True), op.operands
    if op.name == "arith.divf":  # It is lowered to a multiplication by the reciprocal.
        right = builder.arith("divf", builder.constant(1, value.type), right)
    return builder.emit_value("math.fma", [left, right, builder.constant(0, value.type)], value.type)


class FloatFlow:
    """A graph whose nodes are the ops of `flow.module`, with an edge wherever one reads a float that another wrote."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.get_input_ops = functools.cache(self._find_input_ops)
        self._writers: dict[Value, list[Op]] = defaultdict(list)  # By allocation.
        for op in flow.module.top.walk():
            for buffer in self.get_written_buffers(op):
                for allocation in self.find_allocations(buffer):
                    self._writers[allocation].append(op)

    @staticmethod
    def get_written_buffers(op: Op) -> list[Value]:
        if op.has_trait(Trait.ALLOCATION):
            return [op.result] if op.operands else []
        if is_dot(op):
            operands = [get_accumulator(op)]
        elif op.name == "ttng.tmem_copy":
            operands = op.operands[1:2]
        elif isinstance(access := get_access(op), TileAccess):
            operands = [access.tile] if access.kind is AccessKind.LOAD else []
        else:
            operands = op.operands if op.name in _BUFFER_WRITES or op.has_trait(Trait.ASYNC_COPY) else []
        return [operand for operand in operands if operand.type.kind is Kind.MEMDESC]

    def _get_forwarded_values(self, value: Value) -> list[Value]:
        op = value.producer
        if op and op.name == "ttng.warp_group_dot_wait":
            return [op.operands[op.results.index(value)]]
        if op and op.has_trait(Trait.MEMDESC_VIEW):
            return [SourceOp(op).source]
        return [] if op and op.has_trait(Trait.SELECT) and is_float(value) else self.flow.get_sources(value)

    def find_allocations(self, value: Value) -> list[Value]:
        forwarded = find_reachable([value], self._get_forwarded_values)
        return [candidate for candidate in forwarded if not self._get_forwarded_values(candidate)]

    def find_writers(self, value: Value) -> list[Op]:
        """Return the ops that may have computed the float `value`, or written the buffer `value`."""
        roots = self.find_allocations(value)
        if value.type.kind is Kind.MEMDESC:
            return [op for root in roots for op in self._writers.get(root, ())]
        return [root.producer for root in roots if root.producer]

    def _find_bit_sources(self, bits: Value) -> list[Op]:
        """Return the bitcasts of floats from which the integer `bits` is computed, as in `tl.flip`."""

        def is_float_bitcast(op: Op) -> bool:
            return op.has_trait(Trait.BITCAST) and is_float(op.operands[0])

        def get_inputs(op: Op) -> list[Op]:
            operands = [] if get_access(op) else [each for each in op.operands if not is_float(each)]
            return [writer for operand in operands for writer in self.find_writers(operand)]

        return list(filter(is_float_bitcast, find_reachable(self.find_writers(bits), get_inputs)))

    def _find_input_ops(self, op: Op) -> list[Op]:
        if op.has_trait(Trait.BITCAST) and op.operands[0].type.element.kind is Kind.INT:
            return self._find_bit_sources(op.operands[0])
        if is_global_read(op):
            operands = OpView(op).get_values("other") if op.has_trait(Trait.LOAD, Trait.ASYNC_COPY) else []
        else:
            operands = [each for each in op.operands if op.name not in _BUFFER_WRITES or is_float(each)]
        floats = (each for each in operands if each.type.element.kind is Kind.FLOAT)
        return [writer for operand in floats for writer in self.find_writers(operand)]

    def _list_next_ops(self, is_boundary: Callable[[Op], bool], op: Op) -> list[Op]:
        if not is_boundary(op):
            return self.get_input_ops(op)
        return self.find_writers(get_accumulator(op)) if is_dot(op) else []

    def find_upstream_ops(
        self, values: Iterable[Value], is_boundary: Callable[[Op], bool] = lambda _: False
    ) -> list[Op]:
        """Return the ops whose results flow into `values`, nearest first, without passing an op that `is_boundary`.

        The accumulator of a dot is followed even if the dot is a boundary.
        """
        writers = (op for value in values for op in self.find_writers(value))
        return find_reachable(writers, functools.partial(self._list_next_ops, is_boundary))

    def cache_upstream_bits(
        self, get_bits: Callable[[Op], int], is_boundary: Callable[[Op], bool] = lambda _: False
    ) -> Callable[[Value], int]:
        """Return a function that gives the bitwise or of `get_bits` over a value's `find_upstream_ops`."""
        get_reachable_bits = cache_reachable_bits(get_bits, functools.partial(self._list_next_ops, is_boundary))
        return lambda value: get_reachable_bits(self.find_writers(value))
