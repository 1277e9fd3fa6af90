"""Rewrites AMD memory ops into a vendor-neutral form for analysis and the executor. The result is never compiled.

A buffer op becomes the equivalent pointer op, and an mbarrier op becomes the NVIDIA op. A TDM (Tensor Data Mover)
transfer gets the same operands on every Triton release: a descriptor that holds the offsets and the predicate, the row
indices of a gather or scatter, and the tile.
"""

from collections.abc import Callable

from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.syntax import quote
from tritonkit.compiler.ir.types import I32, I64, Kind

UPDATE_DESCRIPTOR = "amdg.update_tensor_descriptor"
_ADDED_ATTRIBUTE, _NO_OP = "tritonkit.added", "ub.poison"
WARP_PIPELINE_STAGE = "scf.execute_region"
TDM_LOADS = ("amdg.async_tdm_copy_global_to_local", "amdg.async_tdm_gather")
TDM_STORES = ("amdg.async_tdm_copy_local_to_global", "amdg.async_tdm_scatter")


def _emit_pointers(op: Op, base: Value, offsets: Value) -> Value:
    """Return `base + offsets` as a tensor of pointers.

    The hardware drops an access at a negative offset. Zero-extended, such an offset is outside every tensor, so the
    access is reported.
    """
    builder = Builder(op)
    if base not in op.module.kernel.get_body().args:  # From an argument, a negative offset is out of bounds.
        offsets = builder.cast("arith.extui", offsets, I64)
    base_tensor = builder.splat_like(base, offsets)
    return builder.emit_value("tt.addptr", [base_tensor, offsets], base_tensor.type)


def _mutate_op(op: Op, name: str, *operands: Value) -> None:
    op.name, op.operands = name, list(operands)
    op.properties.pop("operandSegmentSizes", None)


def _rewrite_buffer_load(op: Op) -> None:
    (base,), (offsets,), _, mask, other = op.get_segments()
    op.name = "tt.load"
    op.set_segments([[_emit_pointers(op, base, offsets)], mask, other if mask else []])


def _rewrite_buffer_load_to_local(op: Op) -> None:
    tile, (base,), (offsets,), mask, other, _ = op.get_segments()
    op.name = "ttg.async_copy_global_to_local"
    op.set_segments([[_emit_pointers(op, base, offsets)], tile, mask, other if mask else []])


def _rewrite_buffer_store(op: Op) -> None:
    (value,), (base,), (offsets,), _, mask = op.get_segments()
    _mutate_op(op, "tt.store", _emit_pointers(op, base, offsets), value, *mask)


def _rewrite_buffer_atomic_rmw(op: Op) -> None:
    (base,), (offsets,), (value,), _, mask = op.get_segments()
    _mutate_op(op, "tt.atomic_rmw", _emit_pointers(op, base, offsets), value, *mask)


def _rewrite_buffer_atomic_cas(op: Op) -> None:
    base, offsets, expected, value, *_ = op.operands
    _mutate_op(op, "tt.atomic_cas", _emit_pointers(op, base, offsets), expected, value)


def _rewrite_copy_to_global(op: Op) -> None:
    tile, pointers, *mask = op.operands
    builder = Builder(op)
    values = builder.emit_value(
        "ttg.local_load", [tile], pointers.type.with_element(tile.type.element), asynchronous=""
    )
    replace_uses(op.module.top, op.result, builder.emit_value(_NO_OP, [], op.results.pop().type))
    _mutate_op(op, "tt.store", pointers, values, *mask)


def _emit_async_arrive(op: Op, barrier: Value, engine: str, count: int) -> None:
    Builder(op, after=True).emit_op("ttng.arrive_barrier", [barrier], count=str(count), after=quote(engine))


def _get_thread_count(op: Op) -> int:
    return op.module.get_warp_count(op) * op.module.top.get_integer("ttg.threads-per-warp")


def _rewrite_arrive(op: Op) -> None:
    """Count one arrival per thread. If the returned phase is used, leave the op, which is then unsupported."""
    if not any(op.result in user.operands for user in op.module.top.walk()):
        op.name, op.results, op.properties["count"] = (
            "ttng.arrive_barrier",
            [],
            str(op.get_integer("count") * _get_thread_count(op)),
        )


def _rewrite_async_copy_arrive(op: Op) -> None:
    _emit_async_arrive(op, op.operands[0], "cp.async", _get_thread_count(op))
    _mutate_op(op, _NO_OP)


def _rewrite_wait(op: Op) -> None:
    op.name = "ttng.wait_barrier"
    op.set_segments([op.operands[:1], op.operands[1:], [], []])


def _rewrite_tdm_transfer(op: Op) -> None:
    """Move the offsets and the predicate of a transfer into its descriptor, and its barrier into an arrive op.

    Before Triton 3.8, they are operands of the transfer, and a negative offset is not clipped.
    """
    descriptor, *rest = op.operands
    tile, *barrier = (value for value in rest if value.type.kind is Kind.MEMDESC)
    leading, trailing = rest[: rest.index(tile)], rest[rest.index(tile) :]
    offsets, predicate = ([value for value in part if value.type.kind is Kind.INT] for part in (leading, trailing))
    if offsets:
        builder = Builder(op)
        offsets = [builder.constant(0, I32) for _ in descriptor.type.shape[len(offsets) :]] + offsets
        update = builder.emit_op(UPDATE_DESCRIPTOR, clamp_bounds="", unclipped="")
        update.set_segments([[descriptor], offsets, [], predicate])
        descriptor = update.add_result(descriptor.type)
    if barrier:  # Each warp transfers a slice of the tile, and arrives when that slice is complete.
        _emit_async_arrive(op, barrier[0], "TDM transfer", op.module.get_warp_count(op))
    _mutate_op(op, op.name, descriptor, *(value for value in leading if value.type.kind is Kind.TENSOR), tile)


def _inline_pipeline_stage(op: Op) -> None:
    """Inline the body of `op`, one stage of a warp pipeline, into the parent block."""
    assert op.parent is not None
    terminator = op.get_body().ops[-1]
    for result, value in zip(op.results, terminator.operands, strict=True):
        replace_uses(op.module.top, result, value)
    for inner in op.get_body().ops:
        inner.parent = op.parent
    op_index = op.parent.ops.index(op)
    op.parent.ops[op_index + 1 : op_index + 1] = op.get_body().ops
    op.regions = []
    for removed_op in (op, terminator):
        removed_op.results = []
        _mutate_op(removed_op, _NO_OP)


def _split_fused_loads(op: Op) -> None:
    """Split a fused load into single loads. A wait counts them as one, so all but the last are `uncounted`."""
    count = len(op.operands) // 2
    *others, last = zip(op.operands[:count], op.operands[count:], strict=True)
    for operands in others:
        Builder(op).emit_op(TDM_LOADS[0], operands, uncounted="")
    _mutate_op(op, TDM_LOADS[0], *last)


_REWRITES: dict[str, Callable[[Op], None]] = {
    "amdg.buffer_load": _rewrite_buffer_load,
    "amdg.buffer_load_to_local": _rewrite_buffer_load_to_local,
    "amdg.buffer_store": _rewrite_buffer_store,
    "amdg.buffer_atomic_rmw": _rewrite_buffer_atomic_rmw,
    "amdg.buffer_atomic_cas": _rewrite_buffer_atomic_cas,
    "amdg.async_copy_local_to_global": _rewrite_copy_to_global,
    "amdg.async_tdm_fused_copy_global_to_local": _split_fused_loads,
    "amdg.init_barrier": lambda op: _mutate_op(op, "ttng.init_barrier", *op.operands),
    "amdg.arrive_barrier": _rewrite_arrive,
    "amdg.async_copy_mbarrier_arrive": _rewrite_async_copy_arrive,
    "amdg.wait_barrier": _rewrite_wait,
    WARP_PIPELINE_STAGE: _inline_pipeline_stage,
    **dict.fromkeys([*TDM_LOADS, *TDM_STORES], _rewrite_tdm_transfer),
}


def normalize_amd_ops(module: Module) -> Module:
    """Rewrite `module` in place and return it. No op is removed or reordered, and inserted ops are marked."""
    original_ops = list(module.top.walk())
    for op in original_ops:
        if op.name in _REWRITES:
            _REWRITES[op.name](op)
    for op in set(module.top.walk()).difference(original_ops):
        op.attributes[_ADDED_ATTRIBUTE] = ""
    return module


def get_original_ops(module: Module) -> list[Op]:
    """Return one op for each op that Triton printed, omitting those that `normalize_amd_ops` inserted."""
    return [op for op in module.top.walk() if _ADDED_ATTRIBUTE not in op.attributes]
