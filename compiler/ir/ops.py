"""The table of Triton's ops, with their operand names and traits, and typed views that access operands by name.

A trait is a property that a pass tests instead of an op's name: `op.has_trait(Trait.LOOP)`. A view wraps one op:
`ForOp(op).step` reads an operand, and `MemoryOp(op).mask = mask` replaces or adds one.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tritonkit.compiler.ir.nodes import Block, Op, Value


class Trait(enum.IntEnum):
    CONTAINER = enum.auto()  # Has no effect apart from structuring the ops in its regions.
    FUNCTION = enum.auto()
    CALL = enum.auto()
    RETURN = enum.auto()
    LOOP = enum.auto()
    FOR = enum.auto()
    WHILE = enum.auto()
    IF = enum.auto()
    CONDITIONAL_BRANCH = enum.auto()  # A terminator whose condition selects what runs next.
    WARP_SPECIALIZE = enum.auto()
    WORKER_PARTITIONS = enum.auto()  # Has one region for each worker partition.
    SELECT = enum.auto()
    LAYOUT_ONLY = enum.auto()  # Changes only which threads hold each element.
    SHAPE_ONLY = enum.auto()  # Repeats or reorders the elements of its one operand.
    BROADCAST = enum.auto()  # `SHAPE_ONLY`, and each dimension of the operand keeps its index.
    BITCAST = enum.auto()
    PRESERVES_ORIGIN = enum.auto()  # A pointer or descriptor in its result derives from one in its operands.
    NO_DEREFERENCE = enum.auto()  # May take a pointer or descriptor, but accesses no tensor through it.
    NO_BUFFER_ACCESS = enum.auto()  # May take or return a memory descriptor, but does not access its buffer.
    LOAD = enum.auto()  # From global memory to registers.
    ASYNC_COPY = enum.auto()  # From global memory to shared memory, through pointers.
    STORE = enum.auto()
    ATOMIC = enum.auto()  # Through pointers. A TMA reduction is not included.
    COMPARE_AND_SWAP = enum.auto()
    ALLOCATION = enum.auto()  # Of shared or tensor memory.
    MEMDESC_VIEW = enum.auto()  # Returns a memory descriptor for all or part of its operand's buffer.
    BARRIER = enum.auto()  # Synchronizes the warps of one partition.


# Each row has op names, operand names and traits. A name that ends in `*` is a prefix, and adds its traits to every op
# that matches. An operand is optional with `?` and variadic with `*`.
_TABLE: list[tuple[str, str, *tuple[Trait, ...]]] = [
    ("builtin.module", "", Trait.CONTAINER),
    ("tt.func", "", Trait.FUNCTION, Trait.CONTAINER),
    ("tt.call", "arguments*", Trait.CALL, Trait.NO_DEREFERENCE),
    ("tt.return", "values*", Trait.RETURN, Trait.NO_DEREFERENCE),
    ("scf.*", "", Trait.CONTAINER, Trait.NO_DEREFERENCE, Trait.NO_BUFFER_ACCESS),
    ("cf.* ttg.warp_yield", "", Trait.NO_DEREFERENCE, Trait.NO_BUFFER_ACCESS),
    ("scf.for", "start stop step initial_values*", Trait.FOR, Trait.LOOP),
    ("scf.while", "initial_values*", Trait.WHILE, Trait.LOOP),
    ("scf.if", "condition", Trait.IF),
    ("scf.condition", "condition values*", Trait.CONDITIONAL_BRANCH),
    ("cf.cond_br", "condition true_values* false_values*", Trait.CONDITIONAL_BRANCH),
    ("ttg.warp_specialize*", "", Trait.CONTAINER, Trait.NO_BUFFER_ACCESS),
    ("ttg.warp_specialize", "captures*", Trait.WARP_SPECIALIZE),
    ("ttg.warp_specialize.partitions", "captures*", Trait.WORKER_PARTITIONS),
    ("arith.select", "condition true_value false_value", Trait.SELECT, Trait.PRESERVES_ORIGIN, Trait.NO_BUFFER_ACCESS),
    ("ttg.convert_layout", "source", Trait.LAYOUT_ONLY, Trait.PRESERVES_ORIGIN),
    ("tt.splat tt.broadcast", "source", Trait.BROADCAST, Trait.SHAPE_ONLY, Trait.PRESERVES_ORIGIN),
    ("tt.expand_dims tt.reshape tt.trans", "source", Trait.SHAPE_ONLY, Trait.PRESERVES_ORIGIN),
    ("tt.bitcast", "source", Trait.BITCAST, Trait.PRESERVES_ORIGIN),
    ("tt.split tt.unsplat amdg.extract_slice", "source", Trait.PRESERVES_ORIGIN),
    ("tt.gather", "source indices", Trait.PRESERVES_ORIGIN),
    ("tt.addptr tt.cat tt.join tt.make_tensor_descriptor", "", Trait.PRESERVES_ORIGIN),
    ("arith.extsi arith.extui arith.trunci arith.sitofp arith.bitcast tt.int_to_ptr", "source"),
    ("tt.ptr_to_int", "source", Trait.NO_DEREFERENCE),
    ("arith.* ttg.warp_* tt.print amdg.tdm_prefetch ttng.tensormap_fenceproxy_acquire", "", Trait.NO_DEREFERENCE),
    ("tt.reduce* tt.scan* tt.map_elementwise*", "", Trait.NO_DEREFERENCE),
    ("tt.load", "pointer mask? other?", Trait.LOAD),
    ("ttg.async_copy_global_to_local", "pointer tile mask? other?", Trait.ASYNC_COPY),
    ("tt.store", "pointer value mask?", Trait.STORE),
    ("tt.atomic_*", "", Trait.ATOMIC),
    ("tt.atomic_load", "pointer mask?"),
    ("tt.atomic_rmw tt.atomic_store", "pointer value mask?"),
    ("tt.atomic_cas", "pointer expected value", Trait.COMPARE_AND_SWAP),
    ("tt.atomic_poll", "pointer expected timeout?"),
    ("ttng.tensormap_create", "address base box_shape* shape* strides* element_strides*", Trait.NO_DEREFERENCE),
    ("ttng.reinterpret_tensor_descriptor", "source", Trait.NO_DEREFERENCE),
    ("amdg.update_tensor_descriptor", "descriptor offsets* bounds* predicate?", Trait.PRESERVES_ORIGIN),
    # The coordinates of a gather or scatter include its row indices, and those of an im2col load its offsets.
    ("ttng.async_tma_copy_global_to_local ttng.async_tma_gather", "descriptor coordinates* barrier tile predicate"),
    ("ttng.async_tma_copy_local_to_global ttng.async_tma_scatter", "descriptor coordinates* tile"),
    ("ttng.async_tma_reduce", "descriptor coordinates* tile"),
    # TDM transfers have these operands only after `normalize_amd_ops`.
    ("amdg.async_tdm_copy_global_to_local amdg.async_tdm_gather", "descriptor coordinates* tile"),
    ("amdg.async_tdm_copy_local_to_global amdg.async_tdm_scatter", "descriptor coordinates* tile"),
    ("ttg.local_alloc", "value?", Trait.ALLOCATION, Trait.NO_DEREFERENCE),
    ("ttng.tmem_alloc", "value?", Trait.ALLOCATION),
    ("ttg.local_load ttng.tmem_load", "source token?"),
    ("ttg.local_gather", "source indices token?"),
    ("ttg.local_scatter", "source values indices token?"),
    ("ttg.local_atomic_scatter_rmw", "source values indices mask?"),
    ("ttg.local_store", "value target", Trait.NO_DEREFERENCE),
    ("ttg.local_dealloc ub.poison", "", Trait.NO_BUFFER_ACCESS),
    ("ttg.memdesc_index", "source index", Trait.MEMDESC_VIEW),
    ("ttg.memdesc_subslice ttng.tmem_subslice ttg.memdesc_trans", "source", Trait.MEMDESC_VIEW),
    ("ttg.memdesc_reshape ttg.memdesc_reinterpret", "source", Trait.MEMDESC_VIEW),
    ("gpu.barrier ttg.local_barrier ttg.barrier", "", Trait.BARRIER),  # `ttg.barrier` since Triton 3.7.
    ("ttng.init_barrier ttng.inval_barrier ttng.async_copy_mbarrier_arrive", "barrier"),
    ("ttng.arrive_barrier ttng.barrier_expect", "barrier predicate?"),
    ("ttng.wait_barrier", "barrier phase predicate? dependencies*"),
    ("ttng.tc_gen5_commit", "barrier predicate? buffers*"),
    ("tt.dot ttng.warp_group_dot", "a b accumulator use_accumulator?"),
    ("ttng.tc_gen5_mma", "a b accumulator token? use_accumulator predicate barriers* barrier_predicates*"),
    (
        "ttng.tc_gen5_mma_scaled",
        "a b accumulator token? a_scale b_scale use_accumulator predicate barriers* barrier_predicates*",
    ),
]


class OpInfo(NamedTuple):
    operands: tuple[str, ...]
    traits: frozenset[Trait]


@functools.cache
def get_op_info(name: str) -> OpInfo:
    """Return the merged rows that match the op `name`. An unknown op has no operand names and no traits."""
    rows = [
        row
        for row in _TABLE
        if any(name.startswith(key[:-1]) if key.endswith("*") else name == key for key in row[0].split())
    ]
    operands = tuple(operand for row in rows for operand in row[1].split())
    return OpInfo(operands, frozenset(trait for row in rows for trait in row[2:]))


def get_op_names(*traits: Trait) -> list[str]:
    """Return the names, excluding prefixes, of the ops that have any of `traits`."""
    names = (name for row in _TABLE for name in row[0].split() if not name.endswith("*"))
    return [name for name in names if not get_op_info(name).traits.isdisjoint(traits)]


@functools.cache
def _needs_segment_sizes(operands: tuple[str, ...]) -> bool:
    return sum(operand[-1] in "?*" for operand in operands) > 1


@functools.cache
def _compute_slices(operands: tuple[str, ...], operand_count: int, segment_sizes: tuple[int, ...]) -> dict[str, slice]:
    if not (sizes := list(segment_sizes)):
        remaining_count = operand_count - sum(operand[-1] not in "?*" for operand in operands)
        for operand in operands:
            sizes.append({"*": remaining_count, "?": min(remaining_count, 1)}.get(operand[-1], 1))
            remaining_count -= sizes[-1] if operand[-1] in "?*" else 0
    slices, start = {}, 0
    for operand, size in zip(operands, sizes, strict=True):
        slices[operand.rstrip("?*")] = slice(start, start := start + size)
    return slices


class OpView:
    def __init__(self, op: Op) -> None:
        self.op, self._operands = op, get_op_info(op.name).operands

    def _get_segment_sizes(self) -> list[int]:
        """Return `operandSegmentSizes` if it is needed. Triton releases differ in whether other ops have it."""
        return self.op.get_integers("operandSegmentSizes") if _needs_segment_sizes(self._operands) else []

    def get_slices(self) -> Mapping[str, slice]:
        """Return the range of `op.operands` that each operand name refers to."""
        return _compute_slices(self._operands, len(self.op.operands), tuple(self._get_segment_sizes()))

    def get_values(self, *names: str) -> list[Value]:
        """Return the values of the operands `names`, omitting those that the op does not have."""
        slices = self.get_slices()
        return [value for name in names if name in slices for value in self.op.operands[slices[name]]]

    def set_value(self, name: str, value: Value) -> None:
        slices = self.get_slices()
        if self._get_segment_sizes():
            segments = {key: self.op.operands[indices] for key, indices in slices.items()}
            segments[name][:] = [value]
            self.op.set_segments(list(segments.values()))
        else:
            self.op.operands[slices[name]] = [value]


class _Operand:
    """A view's attribute for the operand of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, view: OpView, value: Value) -> None:
        view.set_value(self.name, value)


class _Required(_Operand):
    def __get__(self, view: OpView, owner: type) -> Value:
        if values := view.get_values(self.name):
            return values[0]
        raise AssertionError(f"{view.op.name} has no operand {self.name}")


class _Optional(_Operand):
    def __get__(self, view: OpView, owner: type) -> Value | None:
        return next(iter(view.get_values(self.name)), None)


class _Variadic(_Operand):
    def __get__(self, view: OpView, owner: type) -> list[Value]:
        return view.get_values(self.name)


class ForOp(OpView):
    start, stop, step, initial_values = _Required(), _Required(), _Required(), _Variadic()


class ConditionalOp(OpView):
    """An `scf.if`, a conditional branch or a select."""

    condition, true_value, false_value = _Required(), _Required(), _Required()


class WhileOp(OpView):
    @property
    def condition(self) -> Value:
        return ConditionalOp(self.op.get_body().ops[-1]).condition


class WarpSpecializeOp(OpView):
    @property
    def worker_blocks(self) -> list[Block]:
        """The entry block of each worker partition."""
        return [region[0] for region in self.op.get_body(1).ops[0].regions]

    @property
    def capturing_op(self) -> Op:
        """The op whose operands the worker partitions receive. In Triton 3.6 it is the viewed op itself."""
        return self.op if self.op.operands else self.op.get_body(1).ops[0]


class SourceOp(OpView):
    """A cast, a view, or another op whose result is read from one source."""

    source = _Required()


class IndexedBufferOp(OpView):
    """A gather from, or a plain or atomic scatter to, the shared buffer `source`."""

    source, indices, values, mask = _Required(), _Required(), _Required(), _Optional()


class MemoryOp(OpView):
    """A load, store or atomic through pointers."""

    pointer, value, expected = _Required(), _Required(), _Required()
    mask, other, timeout = _Optional(), _Optional(), _Optional()

    @property
    def address(self) -> Value:
        """The pointer, or the descriptor if the op is a transfer."""
        return self.get_values("pointer", "descriptor")[0]


class TransferOp(OpView):
    """A TMA or TDM transfer, an update of its descriptor, or an asynchronous copy to a tile."""

    descriptor, coordinates, tile = _Required(), _Variadic(), _Required()
    barrier, predicate = _Required(), _Optional()


class TensorMapCreateOp(OpView):
    address, base, shape, strides = _Required(), _Required(), _Variadic(), _Variadic()


class MbarrierOp(OpView):
    barrier, phase, predicate = _Required(), _Required(), _Optional()


class MmaOp(OpView):
    a, b, accumulator, token = _Required(), _Required(), _Required(), _Optional()
    use_accumulator, predicate, barriers, barrier_predicates = _Required(), _Required(), _Variadic(), _Variadic()
