"""A uniform view of the ops that access global memory."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait, TransferOp, get_op_names
from tritonkit.compiler.ir.portable import TDM_LOADS, TDM_STORES
from tritonkit.compiler.ir.types import Kind, Type


class AccessKind(enum.IntEnum):
    LOAD = 1
    ATOMIC = 2
    STORE = 3

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, eq=False)
class PointerAccess:
    """A load, store or atomic through a pointer or a tensor of pointers."""

    op: Op
    kind: AccessKind
    pointer: Value
    mask: Value | None = None
    stored_value: Value | None = None

    @property
    def element_type(self) -> Type:
        return self.pointer.type.pointee

    @property
    def is_maskable(self) -> bool:
        return "mask" in MemoryOp(self.op).get_slices()

    def set_mask(self, mask: Value) -> None:
        MemoryOp(self.op).mask = mask

    def set_zero_default(self, builder: Builder) -> None:
        """Set the `other` operand of an unmasked load to 0, so that its result is defined once a mask is added."""
        if self.op.has_trait(Trait.LOAD) and not self.mask and not self.op.result.type.has_pointers:
            MemoryOp(self.op).other = builder.constant(0, self.op.result.type)


@dataclass(frozen=True, eq=False)
class TileAccess:
    """A transfer between a descriptor's tensor and shared memory.

    `coordinates` is empty for TDM, whose descriptors contain their own coordinates.
    """

    op: Op
    kind: AccessKind
    descriptor: Value
    coordinates: list[Value]
    tile: Value
    mask: Value | None = None

    @property
    def element_type(self) -> Type:
        return self.descriptor.type.element

    @property
    def row_indices(self) -> Value | None:
        """The first coordinate of a TMA gather or scatter, which is a tensor with one element for each row."""
        return self.coordinates[0] if self.coordinates and self.coordinates[0].type.shape else None

    @property
    def block_type(self) -> Type:
        """A type with the shape of what is transferred. The descriptor of a gather or scatter has only one row."""
        return self.tile.type if self.row_indices or is_im2col_load(self.op) else self.descriptor.type


Access = PointerAccess | TileAccess

_POINTER_OP_KINDS = {
    **dict.fromkeys(get_op_names(Trait.LOAD, Trait.ASYNC_COPY), AccessKind.LOAD),
    **dict.fromkeys(get_op_names(Trait.STORE), AccessKind.STORE),
    **dict.fromkeys(get_op_names(Trait.ATOMIC), AccessKind.ATOMIC),
}
_TILE_STORES = {
    "ttng.async_tma_copy_local_to_global": AccessKind.STORE,
    "ttng.async_tma_scatter": AccessKind.STORE,
    "ttng.async_tma_reduce": AccessKind.ATOMIC,
}


def is_im2col_load(op: Op) -> bool:
    """Return whether `op` is a TMA load in im2col mode. `get_access` does not describe it, as its tile is not a box."""
    return op.name == "ttng.async_tma_copy_global_to_local" and "im2col" in TransferOp(op).descriptor.type.text


def get_access(op: Op) -> Access | None:
    """Return the global-memory access that `op` performs, or None if it is not a recognized access."""
    if kind := _POINTER_OP_KINDS.get(op.name):
        view = MemoryOp(op)
        return PointerAccess(op, kind, view.pointer, view.mask, view.value if kind is AccessKind.STORE else None)
    if not op.operands or op.operands[0].type.kind is not Kind.DESCRIPTOR:
        return None
    transfer = TransferOp(op)
    if op.name in ("ttng.async_tma_copy_global_to_local", "ttng.async_tma_gather"):
        mask = transfer.predicate
        return TileAccess(op, AccessKind.LOAD, transfer.descriptor, transfer.coordinates, transfer.tile, mask)
    if op.name in _TILE_STORES:
        return TileAccess(op, _TILE_STORES[op.name], transfer.descriptor, transfer.coordinates, transfer.tile)
    if op.name in (*TDM_LOADS, *TDM_STORES):
        kind = AccessKind.LOAD if op.name in TDM_LOADS else AccessKind.STORE
        return TileAccess(op, kind, transfer.descriptor, [], transfer.tile)
    return None


def find_accesses(module: Module) -> list[Access]:
    return [access for op in module.top.walk() if (access := get_access(op))]


STORE_WAIT = re.compile(r"cp\.async\.bulk\.wait_group\s+(\d+)")
_MEMORY_INSTRUCTION = re.compile(
    r"\b(ldu?|st|atom|red|cp(?!\.async\.bulk\.prefetch)|multimem|tensormap|discard|call|su(ld|st|red)|tex)\b[.\s]"
)


def find_opaque_ops(module: Module) -> list[Op]:
    """Return the ops that may access global memory in a way that no `Access` describes."""

    def is_opaque(op: Op) -> bool:
        if op.get_attribute("asm_string") is not None:
            return any(
                _MEMORY_INSTRUCTION.search(statement) and (".global" in statement or ".shared" not in statement)
                for statement in STORE_WAIT.sub("", op.get_string("asm_string")).split(";")
            )
        if op.name == "tt.extern_elementwise" and not op.get_flag("pure"):
            return True
        has_address_operand = any(value.type.has_pointers or "tensordesc" in value.type.text for value in op.operands)
        return (
            has_address_operand
            and not get_access(op)
            and not op.has_trait(Trait.PRESERVES_ORIGIN, Trait.NO_DEREFERENCE)
        )

    return list(filter(is_opaque, module.top.walk()))
