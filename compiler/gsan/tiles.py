"""Emits IR that computes the addresses of a TMA transfer. The hardware clips a tile to its descriptor's shape."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import TileAccess
from tritonkit.compiler.analysis.pointer_provenance import find_descriptor_creator
from tritonkit.compiler.gsan.widths import VECTOR_BYTES
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.ir.nodes import Value
from tritonkit.compiler.ir.ops import ConditionalOp, TensorMapCreateOp, Trait
from tritonkit.compiler.ir.types import I32, I64, Type, get_tensor_type

ReadParameter = Callable[[Builder, int, Type], Value]
"""Emits a load of the kernel parameter at a position. For a descriptor it yields the tensor's base address."""


class DescriptorGeometry(NamedTuple):
    """The fields of a descriptor as i64 values. Strides are in bytes."""

    base: Value
    shape: list[Value]
    strides: list[Value]


class DescriptorResolver:
    """Recovers the geometry of descriptors. An encoded one is opaque, so its inputs are threaded to its uses."""

    def __init__(self, flow: Flow, read_parameter: ReadParameter) -> None:
        self._flow, self._read_parameter = flow, read_parameter
        self._geometry_values: dict[Value, list[Value]] = {}

    def get_argument_positions(self, descriptor: Value) -> list[int | None]:
        """Return the argument position of each possible source of `descriptor`, or None if it is not an argument."""
        arguments = self._flow.module.kernel.get_body().args
        return [arguments.index(root) if root in arguments else None for root in self._flow.find_roots(descriptor)]

    def emit_geometry(self, access: TileAccess) -> DescriptorGeometry:
        descriptor, rank = access.descriptor, len(access.coordinates)
        match self.get_argument_positions(descriptor):
            case [int(position)]:
                base, *shape_and_strides = self._emit_argument_geometry(Builder(access.op), position, descriptor.type)
            case _:
                base, *shape_and_strides = self._get_geometry_values(descriptor)
        return DescriptorGeometry(base, shape_and_strides[:rank], shape_and_strides[rank:])

    def _emit_argument_geometry(self, builder: Builder, position: int, type: Type) -> list[Value]:
        rank = len(type.shape)
        shape = [
            builder.cast("arith.extsi", self._read_parameter(builder, position + 1 + dim, I32), I64)
            for dim in range(rank)
        ]
        strides = [self._read_parameter(builder, position + 1 + rank + dim, I64) for dim in range(rank)]
        return [
            self._read_parameter(builder, position, I64),
            *shape,
            *(builder.arith("muli", stride, type.itemsize) for stride in strides),
        ]

    def _get_geometry_values(self, descriptor: Value) -> list[Value]:
        """Return the base, shape and strides of `descriptor` as one list, emitting them on first use."""
        if descriptor not in self._geometry_values:
            types = [I64] * (1 + 2 * len(descriptor.type.shape))
            op, kernel = descriptor.producer, self._flow.module.kernel.get_body()
            if op and op.has_trait(Trait.SELECT):
                pairs = list(zip(*map(self._get_geometry_values, self._flow.get_sources(descriptor)), strict=True))
                builder, condition = Builder(op), ConditionalOp(op).condition
                self._geometry_values[descriptor] = [builder.select(condition, *pair) for pair in pairs]
            elif self._flow.get_sources(descriptor):
                self._flow.add_companion_values(descriptor, types, self._geometry_values, self._get_geometry_values)
            elif not op:
                builder = Builder(kernel.ops[0])
                self._geometry_values[descriptor] = self._emit_argument_geometry(
                    builder, kernel.args.index(descriptor), descriptor.type
                )
            else:
                self._geometry_values[descriptor] = self._emit_created_geometry(Builder(op), descriptor)
        return self._geometry_values[descriptor]

    @staticmethod
    def _emit_created_geometry(builder: Builder, descriptor: Value) -> list[Value]:
        if not (creator := find_descriptor_creator(descriptor)):  # The undefined initial value of a loop variable.
            return [builder.constant(0, I64)] * (1 + 2 * len(descriptor.type.shape))
        view = TensorMapCreateOp(creator)
        return [
            builder.cast("tt.ptr_to_int", view.base, I64),
            *(builder.cast("arith.extsi", size, I64) for size in reversed(view.shape)),
            *reversed(view.strides),
            builder.constant(descriptor.type.itemsize, I64),
        ]


def splat_over_rows(
    builder: Builder, access: TileAccess, geometry: DescriptorGeometry
) -> tuple[TileAccess, DescriptorGeometry]:
    """For a gather or scatter, return operands with one element per row, since each row is a separate transfer."""
    if not (rows := access.row_indices):
        return access, geometry

    def splat(values: list[Value]) -> list[Value]:
        return [builder.splat_like(value, rows) for value in values]

    mask = access.mask and builder.splat_like(access.mask, rows)
    return (
        dataclasses.replace(access, coordinates=splat(access.coordinates), mask=mask),
        DescriptorGeometry(builder.splat_like(geometry.base, rows), splat(geometry.shape), splat(geometry.strides)),
    )


def emit_address_range(
    builder: Builder, access: TileAccess, geometry: DescriptorGeometry
) -> tuple[Value, Value, Value]:
    """Return the addresses of the first and last elements transferred, and whether the clipped tile is nonempty."""
    access, geometry = splat_over_rows(builder, access, geometry)
    first, last, is_nonempty = geometry.base, geometry.base, access.mask
    for coordinate, length, size, stride in zip(
        access.coordinates, access.descriptor.type.shape, *geometry[1:], strict=True
    ):
        start = builder.cast("arith.extsi", coordinate, I64)
        low = builder.arith("maxsi", start, 0)
        high = builder.arith("subi", builder.arith("minsi", builder.arith("addi", start, length), size), 1)
        first = builder.arith("addi", first, builder.arith("muli", low, stride))
        last = builder.arith("addi", last, builder.arith("muli", high, stride))
        is_nonempty = builder.and_optional(builder.compare("sle", low, high), is_nonempty)
    assert is_nonempty
    return first, last, is_nonempty


def suppress_transfer(builder: Builder, access: TileAccess, geometry: DescriptorGeometry, condition: Value) -> None:
    """Move the tile outside the descriptor's shape if `condition` holds, so that the hardware clips all of it.

    The op cannot be skipped, because a load must still complete its mbarrier.
    """
    past_end = builder.arith("andi", builder.arith("addi", geometry.shape[0], VECTOR_BYTES - 1), -VECTOR_BYTES)
    replacements = [builder.cast("arith.trunci", past_end, I32), *[builder.constant(0, I32)] * len(geometry.shape[1:])]
    operands = access.op.operands  # Not `access.coordinates`, so that an earlier suppression stays in effect.
    # For a gather or scatter, `condition` has an element for each row, and only the row indices change.
    for index, replacement in enumerate(replacements[:1] if access.row_indices else replacements, 1):
        operands[index] = builder.select(condition, builder.splat_like(replacement, operands[index]), operands[index])


def build_tile_layout(shape: tuple[int, ...], vector_size: int, warp_count: int, cta_count: int) -> tuple[Layout, str]:
    """Return a layout with `vector_size` adjacent elements of the last dimension per thread, and its encoding."""
    zero = (0,) * len(shape)
    bases = [
        (*zero[:dim], 1 << bit, *zero[dim + 1 :])
        for dim in reversed(range(len(shape)))
        for bit in range(shape[dim].bit_length() - 1)
    ]
    vector_bits, thread_bits = vector_size.bit_length() - 1, 5 + warp_count.bit_length() - 1
    thread_bases = (bases[vector_bits:] + [zero] * thread_bits)[:thread_bits]
    layout = Layout(
        tuple(bases[:vector_bits] + bases[vector_bits + thread_bits :]),
        tuple(thread_bases[:5]),
        tuple(thread_bases[5:]),
    )
    return layout, _format_encoding(layout, len(shape), cta_count)


def build_rows_layout(shape: tuple[int, ...], vector_size: int, rows: Layout, cta_count: int) -> tuple[Layout, str]:
    """Return a layout in which each thread holds part of the rows whose indices it has in `rows`, and its encoding."""
    columns = iter([(0, 1 << bit) for bit in range(shape[1].bit_length() - 1)])
    vector_bases = list(itertools.islice(columns, vector_size.bit_length() - 1))
    lanes, warps = (
        tuple((row, 0) if row else next(columns, (0, 0)) for (row,) in bases) for bases in (rows.lanes, rows.warps)
    )
    layout = Layout((*vector_bases, *((row, 0) for (row,) in rows.registers if row), *columns), lanes, warps)
    return layout, _format_encoding(layout, 2, cta_count)


def expand_over_columns(builder: Builder, value: Value, reference: Value) -> Value:
    """Return the scalar or per-row `value` with the shape and layout of the 2D tensor `reference`."""
    if not value.type.shape:
        return builder.splat_like(value, reference)
    encoding, element = reference.type.encoding, value.type.element
    slice_type = get_tensor_type(value.type.shape, element, f"#ttg.slice<{{dim = 1, parent = {encoding}}}>")
    value = builder.emit_value("ttg.convert_layout", [value], slice_type)
    value = builder.emit_value(
        "tt.expand_dims", [value], get_tensor_type((*slice_type.shape, 1), element, encoding), axis="1 : i32"
    )
    return builder.emit_value("tt.broadcast", [value], reference.type.with_element(element))


def _format_encoding(layout: Layout, rank: int, cta_count: int) -> str:
    zero = (0,) * rank
    bases_by_name = {
        "register": layout.registers,
        "lane": layout.lanes,
        "warp": layout.warps,
        "block": [zero] * (cta_count.bit_length() - 1),
    }
    fields = ", ".join(
        f"{name} = {[list(basis) for basis in named_bases]}" for name, named_bases in bases_by_name.items()
    )
    return f"#ttg.linear<{{{fields}}}>"


def emit_element_addresses(
    builder: Builder,
    access: TileAccess,
    geometry: DescriptorGeometry,
    shape: tuple[int, ...],
    encoding: str,
    use_last_element: bool,
) -> tuple[Value, Value]:
    """Return a `shape` tensor of evenly spaced addresses in the tile, and a mask of those in the descriptor's shape.

    Each is the address of the first element of its step or, with `use_last_element`, of the last one transferred.
    """
    block_shape = access.descriptor.type.shape
    addresses = builder.emit_value("tt.splat", [geometry.base], get_tensor_type(shape, I64, encoding))
    in_shape = None
    for dim, (coordinate, size, stride) in enumerate(zip(access.coordinates, *geometry[1:], strict=True)):
        index = expand_over_columns(builder, builder.cast("arith.extsi", coordinate, I64), addresses)
        tile_dim = dim - len(block_shape) + len(shape)  # `shape` may omit leading dimensions of size 1.
        if tile_dim >= 0 and coordinate is not access.row_indices:
            steps = builder.cast(
                "arith.extsi", builder.emit_indices(get_tensor_type(shape, I32, encoding), tile_dim), I64
            )
            index = builder.arith("addi", index, builder.arith("muli", steps, block_shape[dim] // shape[tile_dim]))
        in_shape = builder.and_optional(builder.compare("ult", index, size), in_shape)
        if use_last_element and dim == len(block_shape) - 1:
            end = builder.arith("minsi", builder.arith("addi", index, block_shape[-1] // shape[-1]), size)
            index = builder.arith("subi", end, 1)
        addresses = builder.arith("addi", addresses, builder.arith("muli", index, stride))
    assert in_shape
    return addresses, in_shape


def emit_clipping_mask(builder: Builder, access: TileAccess, geometry: DescriptorGeometry, type: Type) -> Value:
    """Return the mask of the elements in the descriptor's shape, for a tile held in registers as a tensor of `type`.

    The row indices of a scatter are converted to the layout of `type`, which can take shared memory and barriers.
    """
    in_shape, index_type = None, type.with_element(I32)
    for dim, (coordinate, size) in enumerate(zip(access.coordinates, geometry.shape, strict=True)):
        if coordinate is access.row_indices:
            index = expand_over_columns(
                builder, builder.cast("arith.extsi", coordinate, I32), builder.constant(0, index_type)
            )
        else:
            index = builder.emit_value("tt.splat", [coordinate], index_type)
            if (tile_dim := dim - len(access.coordinates) + len(type.shape)) >= 0:
                index = builder.arith("addi", index, builder.emit_indices(index_type, tile_dim))
        in_shape = builder.and_optional(
            builder.compare("ult", index, builder.cast("arith.trunci", size, I32)), in_shape
        )
    assert in_shape
    return in_shape
