"""Fills padded shared buffers with NaNs, as the executor does with every buffer. See `analysis/padded_buffers.py`."""

from __future__ import annotations

from tritonkit.compiler.analysis.padded_buffers import find_paddable_allocations
from tritonkit.compiler.gsan.checks.values.float_flow import FloatFlow, is_dot
from tritonkit.compiler.gsan.tiles import build_tile_layout
from tritonkit.compiler.gsan.widths import VECTOR_BYTES
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.types import I32, Kind, Type, get_integer_type, get_tensor_type, parse_type


def find_padded_operands(float_flow: FloatFlow) -> dict[Op, list[Op]]:
    """Map each product to the paddable allocations that it reads, if some op writes only a part of their tile."""
    flow, allocations_by_dot = float_flow.flow, dict[Op, list[Op]]()

    def is_written_in_parts(allocation: Op) -> bool:
        views = (
            view for op in float_flow.find_writers(allocation.result) for view in float_flow.get_written_buffers(op)
        )
        return any(view.type.shape[-2:] != allocation.result.type.shape[-2:] for view in views)

    for dot in filter(is_dot, flow.module.top.walk()):
        buffers = (operand for operand in dot.operands[:2] if operand.type.kind is Kind.MEMDESC)
        roots = (root.producer for buffer in buffers for root in float_flow.find_allocations(buffer))
        allocations_by_dot[dot] = [op for op in roots if op and is_written_in_parts(op)]
    paddable = find_paddable_allocations(flow) if any(allocations_by_dot.values()) else []
    return {dot: padded for dot, ops in allocations_by_dot.items() if (padded := [op for op in ops if op in paddable])}


def _get_stage_type(type: Type) -> Type:
    return parse_type(type.text.replace(f"<{type.shape[0]}x", "<", 1))


def _emit_stores(builder: Builder, buffer: Value, warp_count: int) -> None:
    type = buffer.type
    if len(type.shape) > 2:
        body, index = builder.emit_for(builder.constant(0, I32), builder.constant(type.shape[0], I32), 1)
        _emit_stores(body, body.emit_value("ttg.memdesc_index", [buffer, index], _get_stage_type(type)), warp_count)
        return
    encoding = build_tile_layout(type.shape, VECTOR_BYTES // type.itemsize, warp_count, 1)[1]
    bits = builder.constant(-1, get_tensor_type(type.shape, get_integer_type(type.element.bits), encoding))
    builder.emit_op("ttg.local_store", [builder.cast("tt.bitcast", bits, type.element), buffer])


def emit_nan_fill(allocation: Op) -> None:
    """Set all bits of the buffer, which is a NaN in every float type, and order that before asynchronous writes."""
    builder = Builder(allocation, after=True)
    _emit_stores(builder, allocation.result, allocation.module.get_warp_count(allocation))
    builder.emit_op("ttng.fence_async_shared", bCluster="false")
