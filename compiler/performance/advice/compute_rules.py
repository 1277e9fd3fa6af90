"""Rules about registers and arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tritonkit.compiler.compat.targets import REGISTERS_PER_SM
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.performance.advice.grid_rules import resize_programs
from tritonkit.compiler.performance.advice.proposals import AdviceKind, Proposal, format_other_lines, rank_lines
from tritonkit.compiler.performance.counts import Counts
from tritonkit.compiler.performance.hardware import CACHE_LINE_BYTES
from tritonkit.compiler.performance.kernel_model import KernelModel, get_tensor_cost, is_scalar_dot
from tritonkit.compiler.performance.workload import Entry, Workload

_MAX_THREADS = 1024
_USABLE_REGISTERS = 96  # For data, per thread, at a reasonable occupancy.
_FULL_FILE_WARPS = 8  # Fewer warps cannot address the whole register file.
_MIN_DOT_SIZE, _TILE_SIZE = 16, 64
_PROGRAM_ID_OP, _DIVISION_OPS = "tt.get_program_id", ("arith.divsi", "arith.remsi", "arith.divui", "arith.remui")
_MULTIPLY_OPS, _FLOAT_CASTS = ("arith.mulf", "math.fma"), ("arith.extf", "arith.truncf")


def _describe_spills(workload: Workload) -> str:
    model, costs = workload.model, workload.model.costs
    live_count = model.warp_count * model.target.warp_size * (costs.vector_registers + costs.spilled_registers)
    needed_count = max(live_count // (model.target.warp_size * _USABLE_REGISTERS), 1)
    warp_count = min(1 << needed_count.bit_length() - 1, _MAX_THREADS // model.target.warp_size)
    if limit := model.kernel.options.get("maxnreg"):
        change = f"Raise or remove `maxnreg={limit}`."
    elif warp_count > model.warp_count and (model.warp_count < _FULL_FILE_WARPS or live_count <= REGISTERS_PER_SM):
        change = f"Raise `num_warps` from {model.warp_count} towards {warp_count}, or use smaller blocks."
    else:
        change = "Use smaller blocks, and loop over them."
    return (
        f"Each thread spills {costs.spilled_registers:,} registers beyond its {costs.vector_registers}, which moves "
        f"{workload.totals.spill_bytes / 1e6:,.0f} MB through the caches, most of it at this line. {change}"
    )


def propose_spill_removal(workload: Workload) -> Proposal | None:
    if not (entries := [entry for entry in workload.entries if entry.counts.spill_bytes]):
        return None
    definition_line = workload.model.definition_line
    lines = [
        line for line in rank_lines(entries, lambda e: e.counts.spill_bytes) if line not in (None, definition_line)
    ]
    return Proposal(
        AdviceKind.REGISTER_SPILL,
        lines[0] if lines else definition_line,
        workload.map_entries(lambda entry: entry.replace_counts(spill_bytes=0)),
        lambda: _describe_spills(workload),
    )


def _is_float64(value: Value) -> bool:
    return (value.type.pointee if value.type.has_pointers else value.type.element).text == "f64"


def _narrow_entry(entry: Entry) -> Entry:
    counts = entry.counts
    if entry.op and any(map(_is_float64, entry.op.operands)) and entry.site:
        return entry._replace(counts=counts.scale(1 / 2)).replace_counts(round_trips=counts.round_trips)
    is_float64_dot = entry.op and counts.tensor_flops and _is_float64(entry.op.operands[0])
    return entry.replace_counts(
        instructions=counts.instructions + counts.float32_replacements,
        float64_instructions=0,
        tensor_flops=counts.flops * get_tensor_cost(32) if is_float64_dot else counts.tensor_flops,
    )


def _describe_float64(workload: Workload, flops: float) -> str:
    model, arguments = workload.model, workload.arguments
    parameters = zip(model.module.kernel.get_body().args, arguments, strict=True)
    sources = [f"the argument `{argument.name}`" for value, argument in parameters if _is_float64(value)]
    widening_lines = {
        line.line
        for op, line in model.lines.items()
        if line and op.name in ("arith.extf", "arith.sitofp", "arith.uitofp") and _is_float64(op.result)
    }
    sources += [f"a conversion at line {number}" for number in sorted(widening_lines)]
    origin = f" It comes from {' and '.join(sources[:3])}." if sources else ""
    return f"The kernel computes {flops:,.0f} operations in float64.{origin} Use float32, if its precision suffices."


def propose_float32(workload: Workload) -> Proposal | None:
    entries = [
        entry
        for entry in workload.entries
        if entry.op and (entry.counts.float64_instructions or entry.counts.tensor_flops)
        if any(map(_is_float64, (*entry.op.operands, *entry.op.results)))
    ]
    if not (flops := sum(entry.counts.flops for entry in entries)):
        return None
    lines = rank_lines(entries, lambda entry: entry.counts.float64_instructions + entry.counts.tensor_flops)
    return Proposal(
        AdviceKind.FLOAT64_ARITHMETIC,
        lines[0],
        workload.map_entries(_narrow_entry),
        lambda: _describe_float64(workload, flops) + format_other_lines(lines),
    )


class _Product(NamedTuple):
    """A matrix product that scalar instructions compute."""

    multiply: Op
    ops: set[Op]  # All ops that a tensor-core dot would replace.
    operand_bits: int
    flops: float
    spans_programs: bool = False  # Whether an operand repeats only across programs, as with one program for each row.


def _trace_operand(value: Value) -> Iterator[Op]:
    """Yield the casts and rearrangements that produce `value`, last first."""
    while (op := value.producer) and (op.name in _FLOAT_CASTS or op.has_trait(Trait.SHAPE_ONLY, Trait.LAYOUT_ONLY)):
        yield op
        value = op.operands[0]


def _get_broadcast_dims(value: Value) -> set[int]:
    """Return the dimensions along which `value` repeats at least `_MIN_DOT_SIZE` times."""
    return {
        dim
        for op in _trace_operand(value)
        if op.name == "tt.broadcast" and op.result.type.shape == value.type.shape
        for dim, size in enumerate(value.type.shape)
        if op.operands[0].type.shape[dim] == 1 and size >= _MIN_DOT_SIZE
    }


def _find_summation(model: KernelModel, multiply: Op, outer_dims: set[int]) -> list[Op] | None:
    """Return the ops that sum the products of `multiply` along another dimension than `outer_dims` or over a loop."""
    chain = [multiply]
    while len(users := model.flow.users.get(chain[-1].result, [])) == 1:
        user = users[0]
        if user.name == "tt.reduce":
            is_sum = user.get_body().ops[0].name == "arith.addf" and user.get_integer("axis") not in outer_dims
            conversions = [op for op in model.flow.users.get(user.results[0], []) if op.has_trait(Trait.LAYOUT_ONLY)]
            return [*chain, *user.walk(), *conversions] if is_sum else None
        if user.name == "scf.yield":
            addends = (operand for op in chain if op.name != "arith.mulf" for operand in op.operands)
            accumulators = [value for value in addends if value.owner is user.parent]
            return chain if any(len(model.flow.users[value]) == 1 for value in accumulators) else None
        keeps_dims = user.has_trait(Trait.LAYOUT_ONLY) or (user.name == "tt.reshape" and not outer_dims)
        if user.name not in ("arith.addf", *_FLOAT_CASTS) and not keeps_dims:
            return None
        chain.append(user)
    return None


def _find_grid_indices(model: KernelModel, value: Value) -> set[Op]:
    """Return the program ids that `value` depends on, and the quotients and remainders that split them."""

    def iter_producers(value: Value) -> Iterator[Op]:
        return filter(None, (source.producer for source in model.flow.find_data_dependencies([value])))

    return {
        op
        for op in iter_producers(value)
        if op.name in (_PROGRAM_ID_OP, *_DIVISION_OPS) and not op.result.type.shape
        if any(inner.name == _PROGRAM_ID_OP for inner in iter_producers(op.result))
    }


def _get_distinct_bytes(workload: Workload, entry: Entry) -> float:
    assert entry.site
    span_bytes = sum(workload.arguments[index].span_bytes if index >= 0 else math.inf for index in entry.site.origins)
    return min(entry.counts.requested_bytes, span_bytes or math.inf)


def _is_reused(workload: Workload, multiply: Entry, operand: Value) -> bool:
    """Return whether each element that is loaded for `operand` takes part in at least `_MIN_DOT_SIZE` products."""
    inputs = {value.producer for value in workload.model.flow.find_data_dependencies([operand])}
    element_counts = [
        _get_distinct_bytes(workload, entry) / entry.site.itemsize
        for entry in workload.entries
        if entry.site and entry.op in inputs
    ]
    return multiply.counts.flops >= _MIN_DOT_SIZE * max(element_counts, default=math.inf)


def _find_summed_product(workload: Workload, multiply: Entry) -> _Product | None:
    """Return the product of `multiply`, if each operand repeats where the other varies, in a tile or in the grid."""
    model, op = workload.model, multiply.op
    assert op
    operands = op.operands[:2]
    left, right = map(_get_broadcast_dims, operands)
    if not (summation := _find_summation(model, op, left | right)):
        return None
    if spans_programs := not (left - right and right - left):
        left_indices, right_indices = (_find_grid_indices(model, value) for value in operands)
        if not ((left - right or right_indices - left_indices) and (right - left or left_indices - right_indices)):
            return None
        if not all(_is_reused(workload, multiply, value) for value in operands):
            return None
    operand_ops = [inner for value in operands for inner in _trace_operand(value)]
    bits = min(value.type.element.bits for value in (*operands, *(inner.operands[0] for inner in operand_ops)))
    flops = multiply.counts.flops * (2 if op.name == "arith.mulf" else 1)
    return _Product(op, {*summation, *operand_ops}, bits, flops, spans_programs)


def _find_products(workload: Workload) -> Iterator[_Product]:
    model = workload.model
    for entry in workload.entries:
        if (op := entry.op) and is_scalar_dot(model.module, op):
            staging_ops = {value.producer for value in op.operands[:2] if value.producer}
            staging_ops |= {inner for value in op.operands[:2] for inner in _trace_operand(value)}
            staging_ops |= {v.producer for inner in staging_ops for v in inner.operands if v.producer}
            ops = {op, *(inner for inner in staging_ops if inner not in model.sites)}
            yield _Product(op, ops, op.operands[0].type.element.bits, entry.counts.flops)
        elif op and op.name in _MULTIPLY_OPS and (product := _find_summed_product(workload, entry)):
            yield product


def _describe_product(product: _Product) -> str:
    if product.spans_programs:
        change = "Programs load the same operands: compute a 2D tile of the result in each, with `tl.dot`."
    elif product.multiply.name != "tt.dot":
        change = "It is written as a sum of broadcast products: load 2D tiles and call `tl.dot`."
    elif product.operand_bits == 32:
        change = 'Pass `input_precision="tf32"` or "tf32x3", or cast the operands to float16 or bfloat16.'
    else:
        change = f"Use operands of a type that the tensor cores support, with every dimension at least {_MIN_DOT_SIZE}."
    return f"This matrix product computes {product.flops / 1e9:,.2f} GFLOP with scalar instructions. {change}"


def _transfer_as_tiles(entry: Entry, byte_count: float) -> Entry:
    """Return the access `entry` as it would be if it moved `byte_count` bytes in contiguous, prefetched tiles."""
    line_count = byte_count / CACHE_LINE_BYTES
    counts = Counts(
        requested_bytes=byte_count, transferred_bytes=byte_count, cache_lines=line_count, transferred_lines=line_count
    )
    return entry._replace(counts=counts)


def _rewrite_as_dot(workload: Workload, product: _Product) -> Workload:
    model, multiply = workload.model, product.multiply
    is_dot = multiply.name == "tt.dot"
    inputs = {value.producer for value in model.flow.find_data_dependencies(multiply.operands[:2]) if not is_dot}

    def rewrite_entry(entry: Entry) -> Entry:
        if entry.op is multiply:
            tensor_flops = product.flops * get_tensor_cost(product.operand_bits)
            return entry._replace(counts=Counts(flops=product.flops, tensor_flops=tensor_flops))
        if entry.site and entry.op in inputs:
            tiled_bytes = min(product.flops / 2 / _TILE_SIZE * entry.site.itemsize, entry.counts.requested_bytes)
            return _transfer_as_tiles(entry, max(tiled_bytes, _get_distinct_bytes(workload, entry)))
        if entry.site and product.spans_programs:
            return _transfer_as_tiles(entry, entry.counts.requested_bytes)
        if entry.op in product.ops or (entry.op in inputs and not entry.counts.flops):
            return entry._replace(counts=Counts())
        return entry.replace_counts(spill_bytes=0)

    changed = workload.map_entries(rewrite_entry)
    tile_count = max(product.flops / 2 / _TILE_SIZE**3, model.target.sm_count)
    return changed if is_dot else resize_programs(changed, min(tile_count / workload.program_count, 1))


def propose_tensor_cores(workload: Workload) -> Proposal | None:
    products = [product for product in _find_products(workload) if product.operand_bits < 64]
    if not products:
        return None
    products.sort(key=lambda product: -product.flops)
    lines = list(dict.fromkeys(workload.model.lines[product.multiply] for product in products))
    return Proposal(
        AdviceKind.TENSOR_CORES_UNUSED,
        lines[0],
        functools.reduce(_rewrite_as_dot, products, workload),
        lambda: _describe_product(products[0]) + format_other_lines(lines),
    )
