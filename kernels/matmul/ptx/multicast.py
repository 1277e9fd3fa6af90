"""Rewrites PTX so that the programs of a cluster share their TMA loads, which Gluon 3.6 cannot express.

The kernel must have the form that `pipeline.py` describes. Its producer warp runs `CLUSTER_WAIT_MARKER` once before its
first load, and waits for every stage to be released before it exits. Its only plain arrivals are on `empty`.

Two programs that need the same box each load half of its rows for both, so an `empty` barrier also counts the peer's
arrivals. Those happen after the load whose stage they release, and therefore cannot count towards an earlier phase.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tritonkit.kernels.matmul.ptx.pipeline import INIT_PATTERN, LOAD_PATTERN, find_descriptors

CLUSTER_WAIT_MARKER = "mov.u32 $0, 0; /* cluster wait */"
_MARKER_COMMENT = CLUSTER_WAIT_MARKER.partition("; ")[2]
_ARRIVE_PATTERN = re.compile(r"@(%p\d+) mbarrier\.arrive\.shared::cta\.b64 _, \[([^\]]+)\];")
_PARAMETER_PATTERN = re.compile(r"\.param .* (\w+_param_\d+)")
_ENTRY_LABEL = "// %bb.0:"
_DEFAULT_PARTITION_THREADS = 128
_LOADED_COLUMNS_INDEX = -4  # `TileSchedule` has one later field, and Triton adds two parameters.


class SharedBox(NamedTuple):
    """The box of operand `operand_index`. A `row_count` of None stands for `TileSchedule.loaded_columns`."""

    operand_index: int
    row_count: int | None
    row_bytes: int


def _format_block(*statements: str) -> str:
    return "{ .reg .b32 rank, word, row; .reg .b16 mask; .reg .pred enabled; " + "; ".join(statements) + "; }"


def _emit_remote_arrive(arrive: re.Match[str], bit: int) -> str:
    """Repeat `arrive` on the barrier of the peer whose rank differs in `bit`."""
    return _format_block(
        "mov.u32 rank, %cluster_ctarank",
        f"xor.b32 rank, rank, {1 << bit}",
        f"mapa.shared::cluster.u32 word, {arrive[2]}, rank",
        f"@{arrive[1]} mbarrier.arrive.shared::cluster.b64 _, [word]",
    )


def _rewrite_load(load: re.Match[str], bit: int, box: SharedBox, row_count_parameter: str) -> str:
    """Turn `load` into a multicast load of the half of `box` that `bit` of the rank selects."""
    return _format_block(
        f"mov.u32 row, {box.row_count}" if box.row_count else f"ld.param.u32 row, [{row_count_parameter}]",
        "shr.u32 row, row, 1",
        "mov.u32 rank, %cluster_ctarank",
        f"bfe.u32 word, rank, {bit}, 1",
        "mul.lo.u32 row, row, word",
        f"and.b32 rank, rank, {~(1 << bit)}",
        f"shl.b32 word, {1 | 1 << (1 << bit)}, rank",
        "cvt.u16.u32 mask, word",
        f"mad.lo.u32 word, row, {box.row_bytes}, {load['tile']}",
        f"add.u32 row, row, {load['row']}",
        f"{load['instruction']}.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [word], "
        f"[{load['descriptor']}, {{{load['column']}, row, {load['batch']}}}], [{load['barrier']}], mask",
    )


def _insert_cluster_barrier(ptx: str) -> str:
    """Insert a cluster barrier, so that no load reaches a program before its mbarriers are initialized.

    All threads arrive, and only the producer warp waits.
    """
    arrive, after_init = "barrier.cluster.arrive.relaxed", [*INIT_PATTERN.finditer(ptx)][-1].end()
    worker_arrive = _format_block(
        "mov.u32 word, %tid.x", f"setp.ge.u32 enabled, word, {_DEFAULT_PARTITION_THREADS}", f"@enabled {arrive}"
    )
    ptx = f"{ptx[:after_init]} fence.mbarrier_init.release.cluster; {arrive};{ptx[after_init:]}"
    assert _MARKER_COMMENT in ptx
    return ptx.replace(_ENTRY_LABEL, f"{_ENTRY_LABEL}\n{worker_arrive}", 1).replace(
        _MARKER_COMMENT, "barrier.cluster.wait;"
    )


def add_multicast(ptx: str, boxes: Sequence[SharedBox]) -> str:
    """Multicast the loads of `boxes`. Each takes one bit of the cluster rank, and its tensor map has half its rows."""
    ptx, bits = _insert_cluster_barrier(ptx), range(len(boxes))
    descriptors, inits = find_descriptors(ptx), [*INIT_PATTERN.finditer(ptx)]
    shared_descriptors = {descriptors[box.operand_index]: (bit, box) for bit, box in enumerate(boxes)}
    first_empty, parameter = inits[len(inits) // 2].start(), _PARAMETER_PATTERN.findall(ptx)[_LOADED_COLUMNS_INDEX]
    ptx = ptx[:first_empty] + INIT_PATTERN.sub(
        lambda init: f"{init['instruction']}, {int(init['count']) * (1 + len(boxes))};", ptx[first_empty:]
    )
    ptx = _ARRIVE_PATTERN.sub(lambda arrive: arrive[0] + "".join(_emit_remote_arrive(arrive, bit) for bit in bits), ptx)

    def rewrite(load: re.Match[str]) -> str:
        shared = shared_descriptors.get(load["descriptor"])
        return _rewrite_load(load, *shared, parameter) if shared else load[0]

    return LOAD_PATTERN.sub(rewrite, ptx)
