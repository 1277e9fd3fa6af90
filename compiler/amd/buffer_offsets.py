"""Moves the part of a buffer access's offsets that a loop advances into the access's base pointer.

A buffer instruction adds a vector register of byte offsets to a scalar base. If the offsets advance, each instruction
needs an addition, a shift and a select for its mask in every iteration. If the base advances instead, LLVM hoists all
three out of the loop.
"""

import functools
import re

from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import ForOp, Trait
from tritonkit.compiler.ir.types import I32

# The index of each op's base pointer among its operands. The offsets follow it.
_BASE_INDICES = {"amdg.buffer_load": 0, "amdg.buffer_load_to_local": 1, "amdg.buffer_store": 1}
_MAX_BYTE_OFFSET = (1 << 31) - 64  # The hardware drops an access that ends beyond 2**31 - 2 bytes.
_MIN_INSTRUCTION_COUNT = 4  # For one access. Advancing its base takes as many scalar instructions.
# A division by zero would be undefined before a loop that has no iteration.
_HOISTABLE_OPS = re.compile(r"arith\.(?!\w*(div|rem))\w+|tt\.(splat|broadcast|expand_dims|make_range)")

type _Product = tuple[Value | int, ...]
"""Loop-invariant scalar factors."""


class _NotAffineError(Exception):
    """A value may not advance by one amount in all elements and iterations."""


def _get_uniform_scalar(value: Value) -> Value | int:
    """Return the scalar or constant that every element of `value` equals."""
    source = Element.from_value(value).value
    if source.constant is not None:
        return source.constant
    if source.type.shape:
        raise _NotAffineError
    return source


class AdvancingAccess:
    """The buffer access `op` in the body of `loop`, whose `offsets` grow by a constant stride in each iteration."""

    def __init__(self, op: Op, loop: Op) -> None:
        self._op, self._base_index, self._loop = op, _BASE_INDICES[op.name], loop
        self._body, self._inner_ops, view = loop.get_body(), set(loop.walk()), ForOp(loop)
        self._initial_values = dict(zip(self._body.args, [view.start, *view.initial_values], strict=True))
        self._is_invariant = functools.cache(self._check_invariance)
        self._base, self.offsets = op.operands[self._base_index : self._base_index + 2]
        self.max_offset = _MAX_BYTE_OFFSET // self._base.type.pointee.itemsize
        if self._base in self._initial_values or self._base.producer in self._inner_ops:
            raise _NotAffineError
        self.stride = self._compute_stride(self.offsets)

    def _check_invariance(self, value: Value) -> bool:
        """Return whether `value` is the same in all iterations. Raise unless its first value can be hoisted."""
        if (op := value.producer) is None or op not in self._inner_ops:
            return value not in self._initial_values
        if not _HOISTABLE_OPS.fullmatch(op.name) or len(op.results) > 1:
            raise _NotAffineError
        return False not in list(map(self._is_invariant, op.operands))

    def _compute_stride(self, value: Value) -> list[_Product]:
        """Return products whose sum is congruent, modulo 2**32, to what each iteration adds to `value`."""
        if self._is_invariant(value):
            return []
        value = Element.from_value(value).value
        if value.type.element.bits < 32:
            raise _NotAffineError
        if not (op := value.producer):
            return [(_get_uniform_scalar(increment),) for increment in self._find_increments(value)]
        if op.name in ("arith.extsi", "arith.extui", "arith.trunci", "arith.addi"):
            return [product for operand in op.operands for product in self._compute_stride(operand)]
        if op.name == "arith.subi":
            return self._compute_stride(op.operands[0]) + self._scale_stride(op.operands[1], -1)
        varying, invariant = self._partition_operands(op, "arith.muli")
        return self._scale_stride(varying, _get_uniform_scalar(invariant))

    def _scale_stride(self, value: Value, factor: Value | int) -> list[_Product]:
        return [(*product, factor) for product in self._compute_stride(value)]

    def _partition_operands(self, op: Op | None, name: str) -> list[Value]:
        """Return the varying and the invariant operand of `op`, which must be a `name` with one of each."""
        if not op or op.name != name or sum(map(self._is_invariant, op.operands)) != 1:
            raise _NotAffineError
        return sorted(op.operands, key=self._is_invariant)

    def _find_increments(self, argument: Value) -> list[Value]:
        """Return the invariant values that each iteration adds to the loop's block argument `argument`."""
        if not (index := self._body.args.index(argument)):
            return [ForOp(self._loop).step]
        value, increments = self._body.ops[-1].operands[index - 1], []
        while value is not argument:
            value, increment = self._partition_operands(value.producer, "arith.addi")
            increments.append(increment)
        return increments

    def advance_base_pointer(self) -> None:
        """Rewrite the access. This is valid if its offsets are between 0 and `max_offset` in every iteration.

        The difference of two such offsets fits in 32 bits, so a stride that is congruent to it is equal to it.
        """
        builder = Builder(self._loop)

        @functools.cache
        def emit_first_value(value: Value) -> Value:
            if (op := value.producer) is None or op not in self._inner_ops:
                return self._initial_values.get(value, value)
            return builder.emit_value(op.name, list(map(emit_first_value, op.operands)), value.type, **op.properties)

        def emit_factor(factor: Value | int) -> Value:
            if isinstance(factor, int):
                return builder.constant((factor + (1 << 31)) % (1 << 32) - (1 << 31), I32)
            return builder.cast("arith.trunci", emit_first_value(factor), I32)

        multiply, add = (functools.partial(builder.arith, name) for name in ("muli", "addi"))
        stride = functools.reduce(add, [functools.reduce(multiply, map(emit_factor, each)) for each in self.stride])
        base, terminator = self._body.add_arg(self._base.type), self._body.ops[-1]
        self._op.operands[self._base_index : self._base_index + 2] = base, emit_first_value(self.offsets)
        self._loop.operands.append(self._base)
        self._loop.add_result(base.type)
        terminator.operands.append(Builder(terminator).emit_value("tt.addptr", [base, stride], base.type))


def match_advancing_access(op: Op) -> AdvancingAccess | None:
    """Return `op` if it is a buffer access of several instructions, whose loop advances its offsets by one stride."""
    if op.name not in _BASE_INDICES or not op.parent or not op.parent.parent.has_trait(Trait.FOR):
        return None
    offsets, module = op.operands[_BASE_INDICES[op.name] + 1], op.module
    thread_count = module.get_warp_count(op) * module.top.get_integer("ttg.threads-per-warp")
    if offsets.type.element_count < _MIN_INSTRUCTION_COUNT * thread_count * op.get_integer("contiguity", 1):
        return None
    try:
        access = AdvancingAccess(op, op.parent.parent)
    except _NotAffineError:
        return None
    return access if access.stride else None
