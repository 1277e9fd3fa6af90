"""Ops that rearrange, combine or multiply tensors. Axes count from the end, because a batch axis may precede them."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tritonkit.compiler.executor.buffers import read_view
from tritonkit.compiler.executor.registry import Function, identity, implements, register_functions
from tritonkit.compiler.executor.values import (
    Array,
    broadcast_value,
    broadcast_values,
    convert_float,
    get_batch_shape,
    to_bits,
    to_dtype,
)
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import MmaOp, SourceOp, Trait, get_op_names

register_functions(dict.fromkeys(get_op_names(Trait.BROADCAST, Trait.LAYOUT_ONLY), identity))
register_functions({"tt.unsplat": lambda x: x.reshape(-1)[0]})


def _wrap_broadcasting(op: Op, function: Function) -> Function:
    """Return a function that broadcasts each operand of `op` to its full shape, and then calls `function`."""
    shapes = [operand.type.shape for operand in op.operands]
    return lambda *operands: function(*broadcast_values(operands, shapes))


def get_axis(op: Op) -> int:
    """Return the `axis` attribute of `op` as a negative index into the shape of its first operand."""
    return op.get_integer("axis") - len(op.operands[0].type.shape)


@implements("tt.make_range")
def _build_make_range(op: Op) -> Function:
    return lambda: np.arange(op.get_integer("start"), op.get_integer("end"), dtype=np.int32)


@implements("tt.expand_dims")
def _build_expand_dims(op: Op) -> Function:
    index = (..., None, *[slice(None)] * -get_axis(op))
    return lambda x: x[index] if x.ndim else x


@implements("tt.trans", "ttg.memdesc_trans")
def _build_transpose(op: Op) -> Function:
    order = op.get_integers("order")
    batch_order = [0, *(axis + 1 for axis in order)]
    return lambda x: x.transpose(order if x.ndim == len(order) else batch_order) if x.ndim else x


@implements("tt.reshape")
def _build_reshape(op: Op) -> Function:
    rank = len(op.operands[0].type.shape)
    return _wrap_broadcasting(op, lambda x: x.reshape(get_batch_shape(x, rank) + op.result.type.shape))


@implements("tt.cat")
def _build_concatenate(op: Op) -> Function:
    return _wrap_broadcasting(op, lambda a, b: np.concatenate([a, b], -len(op.result.type.shape)))


@implements("tt.join")
def _build_join(op: Op) -> Function:
    return _wrap_broadcasting(op, lambda a, b: np.stack([a, b], axis=-1))


@implements("tt.split")
def _build_split(op: Op) -> Function:
    return _wrap_broadcasting(op, lambda x: (x[..., 0][()], x[..., 1][()]))


@implements("tt.gather")
def _build_gather(op: Op) -> Function:
    axis = get_axis(op)
    index_mask = SourceOp(op).source.type.shape[axis] - 1  # The hardware also uses only an index's low bits.
    return _wrap_broadcasting(op, lambda x, indices: np.take_along_axis(x, indices.astype(np.int64) & index_mask, axis))


@implements("tt.histogram")
def _build_histogram(op: Op) -> Function:
    bin_count = op.result.type.element_count

    def compute_histogram(x: Array, mask: Any = True) -> Array:
        return np.bincount(x[mask & (x >= 0) & (x < bin_count)], minlength=bin_count).astype(np.int32)

    return _wrap_broadcasting(op, compute_histogram)


def unpack_fp4(packed: Array, axis: int) -> Array:
    table = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    axis %= packed.ndim
    pairs = np.stack([to_bits(packed) & 15, to_bits(packed) >> 4], axis + 1)
    return table[pairs.reshape(*packed.shape[:axis], -1, *packed.shape[axis + 1 :])]


@implements("ttg.fp4_to_fp")
def _build_fp4_to_fp(op: Op) -> Function:
    return _wrap_broadcasting(op, lambda x: unpack_fp4(x, get_axis(op)).astype(to_dtype(op.result.type)))


_UFUNCS: dict[str, np.ufunc] = {
    "arith.addf": np.add,
    "arith.addi": np.add,
    "arith.mulf": np.multiply,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
}


def _match_ufunc(op: Op) -> np.ufunc | None:
    """Return the ufunc that is equivalent to the combine region of `op`, or None.

    Types narrower than 32 bits return None, because the ufunc would have more rounding error than a tree reduction.
    """
    body = op.get_body()
    is_single_op = len(body.ops) == 2 and len(body.args) == 2 and set(body.ops[0].operands) == set(body.args)
    return _UFUNCS.get(body.ops[0].name) if is_single_op and op.result.type.element.bits >= 32 else None


def _vectorize_region(op: Op, region: Function) -> Function:
    """Return a function that applies the scalar `region` to arrays of one shape."""
    return_values = next(block.ops[-1].operands for block in op.regions[0] if not block.ops[-1].successors)
    dtypes = [to_dtype(value.type) for value in return_values]
    if len(op.regions[0]) == 1 and not any(inner.regions or inner.has_trait(Trait.CALL) for inner in op.get_body().ops):
        return lambda *arrays: [broadcast_value(result, arrays[0].shape) for result in region(*arrays)]

    def apply_per_element(*arrays: Array) -> list[Array]:  # The region may branch on its arguments.
        rows = [region(*scalars) for scalars in zip(*(array.flat for array in arrays), strict=True)]
        columns = zip(zip(*rows, strict=True), dtypes, strict=True)
        return [np.array(column, dtype).reshape(arrays[0].shape) for column, dtype in columns]

    return apply_per_element


def _pack_results(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else arrays


@implements("tt.reduce")
def _build_reduce(op: Op) -> Function:
    shape, axis = op.operands[0].type.shape, get_axis(op)
    if ufunc := _match_ufunc(op):
        return lambda _, x: ufunc.reduce(broadcast_value(x, shape), axis, x.dtype)

    def reduce_tree(region: Function, *operands: Any) -> Any:
        combine = _vectorize_region(op, region)
        partials = [np.moveaxis(x, axis, 0) for x in broadcast_values(operands, [shape] * len(operands))]
        while len(partials[0]) > 1:
            partials = combine(*(x[0::2] for x in partials), *(x[1::2] for x in partials))
        return _pack_results([x[0] for x in partials])

    return reduce_tree


@implements("tt.scan")
def _build_scan(op: Op) -> Function:
    shape, axis, ufunc = op.result.type.shape, get_axis(op), _match_ufunc(op)
    direction = slice(None, None, -1 if op.get_flag("reverse") else 1)

    def scan(region: Function, *operands: Any) -> Any:
        partials = [x.swapaxes(0, axis)[direction] for x in broadcast_values(operands, [shape] * len(operands))]
        if ufunc:
            partials = [ufunc.accumulate(partials[0], 0, partials[0].dtype)]
        else:
            combine = _vectorize_region(op, region)
            for distance in (1 << step for step in range(shape[axis].bit_length() - 1)):
                combined = combine(*(x[:-distance] for x in partials), *(x[distance:] for x in partials))
                partials = [np.concatenate([x[:distance], rest]) for x, rest in zip(partials, combined, strict=True)]
        return _pack_results([x[direction].swapaxes(0, axis) for x in partials])

    return scan


@implements("tt.map_elementwise")
def _build_map_elementwise(op: Op) -> Function:
    shape, pack = op.result.type.shape, op.get_integer("pack")

    def apply(region: Function, *operands: Any) -> Any:
        lanes = [lane for x in operands for lane in broadcast_value(x, shape).reshape(-1, pack).T]
        results = _vectorize_region(op, region)(*lanes)
        return _pack_results([np.stack(results[i : i + pack], 1).reshape(shape) for i in range(0, len(results), pack)])

    return apply


_FLOAT32_TABLES: dict[np.dtype[Any], Array] = {}


def _widen_for_blas(x: Array) -> Array:
    """Convert `x` to a dtype that BLAS supports and that represents `x` exactly."""
    if x.dtype.kind in "iu":
        return x.astype(np.float64)
    if x.itemsize >= 4:
        return x
    if x.dtype == np.float16:
        return np.asarray(convert_float(x, np.dtype(np.float32)))
    if x.dtype not in _FLOAT32_TABLES:  # A table lookup is several times faster than NumPy's conversion.
        _FLOAT32_TABLES[x.dtype] = np.arange(256**x.itemsize).astype(f"u{x.itemsize}").view(x.dtype).astype(np.float32)
    return _FLOAT32_TABLES[x.dtype].take(to_bits(x))


def multiply_accumulate(a: Array, b: Array, accumulator: Any, use_accumulator: Any = True) -> Array:
    """Return `a @ b`, plus `accumulator` if `use_accumulator` is set.

    fp32 operands keep their full precision, even where the GPU would round them to TF32.
    """
    product = _widen_for_blas(a) @ _widen_for_blas(b)
    if accumulator.dtype.kind == "i":
        product = product.astype(np.int64)
    elif product.dtype == accumulator.dtype and accumulator.ndim <= product.ndim:
        return np.add(product, accumulator, out=product) if use_accumulator else product
    result: Array = (product + accumulator if use_accumulator else product).astype(accumulator.dtype, copy=False)
    return result


@implements("tt.dot", "ttng.warp_group_dot")
def _build_dot(op: Op) -> Function:
    a_shape, b_shape = MmaOp(op).a.type.shape, MmaOp(op).b.type.shape
    return lambda a, b, *rest: multiply_accumulate(
        broadcast_value(read_view(a), a_shape), broadcast_value(read_view(b), b_shape), *rest
    )


@implements("ttng.warp_group_dot_wait")
def _build_dot_wait(op: Op) -> Function:
    return identity if len(op.operands) == 1 else lambda *operands: operands
