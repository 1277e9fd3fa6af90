"""Computes which blocks' shared memory a load or store accesses in a cluster.

A tensor in registers may be split among the blocks differently from the buffer. A window is the box of elements that
one block then accesses in another block's part of the buffer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from tritonkit.compiler.analysis.clusters import Cluster, Route
from tritonkit.compiler.consan.regions import Box, intersect_boxes
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.layout import Basis
from tritonkit.compiler.ir.nodes import parse_integers
from tritonkit.compiler.ir.syntax import split_top_level
from tritonkit.compiler.ir.types import Type

_UNSUPPORTED_SPLIT_MESSAGE = "a buffer is split among the blocks of a cluster with an unsupported layout"


def _compute_box(shape: Sequence[int], bases: Sequence[Basis], rank: int) -> Box:
    """Return the box of elements that the block with cluster rank `rank` holds."""
    box = []
    for dim, size in enumerate(shape):
        steps = [basis[dim] for basis in bases]
        length = size >> sum(map(bool, steps))
        if sum(steps) != size - length:
            raise UnsupportedKernel(_UNSUPPORTED_SPLIT_MESSAGE)
        start = sum(step for bit, step in enumerate(steps) if rank >> bit & 1)
        box.append((start, start + length))
    return tuple(box)


def _compute_part_boxes(cluster: Cluster, type: Type, shape: Sequence[int]) -> list[Box]:
    """Return the box that each block holds of an allocation of `shape` with the layout of buffer type `type`."""
    block_bases = [(0,) * (len(shape) - len(basis)) + basis[-len(shape) :] for basis in cluster.get_block_bases(type)]
    split_counts = [1 << sum(bool(basis[dim]) for basis in block_bases) for dim in range(len(shape))]
    bases = [
        tuple(step * size // count for step, size, count in zip(basis, shape, split_counts, strict=True))
        for basis in block_bases
    ]
    return [_compute_box(shape, bases, rank) for rank in range(cluster.size)]


def _is_empty(box: Box) -> bool:
    return any(low >= high for low, high in box)


def _reject_slice() -> Sequence[int]:
    raise UnsupportedKernel(_UNSUPPORTED_SPLIT_MESSAGE)


def compute_view_boxes(
    cluster: Cluster, type: Type, find_origin: Callable[[], Sequence[int]] = _reject_slice
) -> list[Box]:
    """Return the box, possibly empty, that each block holds of a view of `type`, in the view's coordinates.

    `find_origin` returns the view's offsets in its allocation. It is called if the view slices a split dimension.
    """
    allocated_shape = parse_integers(split_top_level(type.text.partition("<")[2][:-1])[-1].replace("x", " "))
    shape = tuple(allocated_shape[-len(type.shape) :]) or type.shape
    boxes = _compute_part_boxes(cluster, type, shape)
    slices_split = any(
        size != view_size and box != (0, size) for size, view_size, box in zip(shape, type.shape, boxes[0], strict=True)
    )
    origin = find_origin() if slices_split else [0] * len(shape)
    shifted_boxes = (
        tuple((low - start, high - start) for (low, high), start in zip(box, origin, strict=True)) for box in boxes
    )
    return [intersect_boxes(box, tuple((0, size) for size in type.shape)) for box in shifted_boxes]


def get_block_box(cluster: Cluster, buffer: Type, rank: int) -> Box:
    return compute_view_boxes(cluster, buffer)[rank] if cluster.size > 1 else _compute_box(buffer.shape, [], rank)


def _iter_routes(cluster: Cluster, buffer: Type) -> Iterator[Route]:
    """Yield a route from each block to each part of `buffer`, in the replica that the block belongs to."""
    for issuer, target in itertools.product(range(cluster.size), repeat=2):
        if not (issuer ^ target) & cluster.get_replica_mask(buffer):
            yield Route(issuer, target)


def iter_windows(
    cluster: Cluster, buffer: Type, buffer_boxes: Sequence[Box], register_bases: Sequence[Basis], writers: Sequence[int]
) -> Iterator[tuple[Route, Box]]:
    """Yield the route and the window of each access from one block to a block's part of `buffer`.

    `register_bases` has the tensor's basis for each bit of the block rank. An empty box means the target's entire part.
    `writers` has the blocks that run a store. Their own writes stand for those of their replicas.
    """
    register_boxes = [_compute_box(buffer.shape, register_bases, rank) for rank in range(cluster.size)]
    for issuer, target in _iter_routes(cluster, buffer):
        window = intersect_boxes(register_boxes[issuer], buffer_boxes[target])
        is_written_by_target = (
            target in writers and target != issuer and register_boxes[target] == register_boxes[issuer]
        )
        if not _is_empty(window) and not is_written_by_target:
            yield Route(issuer, target), () if window == buffer_boxes[target] else window


def iter_gather_windows(
    cluster: Cluster, buffer: Type, buffer_boxes: Sequence[Box], indices: Type, index_bases: Sequence[Basis], axis: int
) -> Iterator[tuple[Route, Box]]:
    """Yield each route of a gather or scatter along `axis`, with the box of `indices` that may select the target."""
    for route in _iter_routes(cluster, buffer):
        target_box = buffer_boxes[route.target]
        reachable_box = (*target_box[:axis], (0, indices.shape[axis]), *target_box[axis + 1 :])
        window = intersect_boxes(_compute_box(indices.shape, index_bases, route.issuer), reachable_box)
        if not _is_empty(window):
            yield route, window
