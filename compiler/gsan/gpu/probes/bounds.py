"""The probe that checks the bounds and alignment of addresses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritonkit.compiler.gsan.gpu.probes.common import (
    LOOP_FOOTER,
    NO_UNROLL,
    Probe,
    assemble_probe,
    emit_loop_header,
    emit_replica_skip,
    emit_report_without_entries,
)
from tritonkit.compiler.gsan.violations import ViolationKind

SUPPRESSED, INSIDE, OUTSIDE = 0, 1, 2
"""The status that the probe returns for each vector. `OUTSIDE` is out of the view, but within the tensor's storage.

A vector that is masked off is `SUPPRESSED`, so the status of a valid vector is its mask, and replaces that mask.
"""


class View(NamedTuple):
    """A tensor argument that an access may address."""

    argument_index: int
    level_count: int  # Of its lattice; 0 if the tensor is dense.


def _emit_allocation_search(probe: Probe) -> str:
    """Set `start0` and `end0` to the last live allocation that starts at or before the probe's only address.

    A range from 0 to 0 contains every address, because subtracting an access's width from its end wraps around.
    """
    return f"""
        {probe.emit_parameter_load("pointer", "allocations")} {probe.emit_parameter_load("step", "allocation_count")}
    BISECT: {NO_UNROLL}
        shr.u64 s, step, 1; mad.lo.u64 slot, s, 16, pointer; ld.global.nc.u64 t, [slot];
        setp.le.u64 p, t, {probe.get_address_operand(0)}; @p mov.b64 pointer, slot;
        sub.u64 step, step, s; setp.gt.u64 p, step, 1; @p bra BISECT;
        ld.global.nc.v2.u64 {{start0, end0}}, [pointer];"""


def _emit_fast_path(probe: Probe, view: View, alignment: int) -> Iterator[str]:
    """Branch to `DONE` if all vectors, masked or not, are aligned and in `view`.

    The test uses 32-bit offsets. It costs at most half as much as the exact test that follows it.
    `pending` collects bits that must be 0, and `bit` the greatest offset.
    """
    vectors = range(probe.vector_count)
    yield f".reg .b32 offset<{len(vectors)}>, reciprocal, stride; mov.b32 pending, 0; mov.b32 bit, 0;"
    for v, address in enumerate(map(probe.get_address_operand, vectors)):
        yield f"sub.u64 t, {address}, start0; mov.b64 {{offset{v}, w}}, t;"
        yield f"max.u32 bit, bit, offset{v}; or.b32 pending, pending, w;"
        if alignment > 1:
            yield f"cvt.u32.u64 u, {address}; and.b32 u, u, {alignment - 1}; or.b32 pending, pending, u;"
    yield f"sub.s64 s, end0, start0; sub.s64 s, s, {probe.vector_bytes}; cvt.u64.u32 t, bit; setp.le.s64 p, t, s;"
    for level in range(view.level_count):  # The quotient from the reciprocal is at most one too small.
        yield probe.emit_parameter_load("s", f"reciprocal{level}", view.argument_index) + "mov.b64 {u, reciprocal}, s;"
        yield probe.emit_parameter_load("s", f"stride{level}", view.argument_index) + "mov.b64 {stride, w}, s;"
        yield "or.b32 pending, pending, w; neg.s32 stride, stride; mov.b32 bit, 0;"
        for offset in (f"offset{v}" for v in vectors):
            yield f"mul.hi.u32 u, {offset}, reciprocal; mad.lo.u32 {offset}, u, stride, {offset};"
            yield f"add.u32 u, {offset}, stride; min.u32 {offset}, {offset}, u; max.u32 bit, bit, {offset};"
        yield probe.emit_parameter_load("s", f"length{level}", view.argument_index)
        yield f"sub.s64 s, s, {probe.vector_bytes}; cvt.u64.u32 t, bit; setp.le.and.s64 p, t, s, p;"
    yield "setp.eq.and.u32 p, pending, 0, p; @p bra DONE;"


def _emit_outside_test(probe: Probe, views: Sequence[View], address: str, width: int, result: str) -> Iterator[str]:
    """Clear the predicate `result` if the `width` bytes at `address` lie in one of `views`."""
    for n, view in enumerate(views or [View(0, 0)]):
        yield f"sub.u64 t, end{n}, {width}; setp.lt.u64 p, {address}, start{n}; setp.gt.or.u64 p, {address}, t, p;"
        yield f"sub.u64 t, {address}, start{n};" if view.level_count else ""
        for level in range(view.level_count):  # The quotient from the reciprocal is at most one too small.
            yield probe.emit_parameter_load("s", f"reciprocal{level}", view.argument_index)
            yield probe.emit_parameter_load("key", f"stride{level}", view.argument_index)
            yield "mul.hi.u64 s, t, s; mul.lo.u64 s, s, key; sub.u64 t, t, s; sub.u64 s, t, key; min.u64 t, t, s;"
            yield probe.emit_parameter_load("key", f"length{level}", view.argument_index)
            yield f"add.u64 s, t, {width}; setp.gt.or.u64 p, s, key, p;"
        yield f"and.pred {result}, {result}, p;"


def _emit_vector_classification(probe: Probe, views: Sequence[View], alignment: int, is_store: bool) -> Iterator[str]:
    """Set `w` to the status of the vector at `address`, and `violation` to its kind.

    Afterwards `count` is the number of its invalid elements, and `address` is that of the first.
    """
    yield f"mov.b32 w, {SUPPRESSED}; mov.b32 violation, {ViolationKind.OUTSIDE_STORAGE:d};"
    yield "mov.b64 count, 0; mov.b64 vector_start, address;"
    yield f"add.u64 vector_end, address, {probe.vector_bytes}; mov.b64 slot, vector_end;"
    yield f"ELEMENT: {NO_UNROLL} sub.u64 slot, slot, {probe.itemsize}; setp.eq.u32 q, 0, 0;"
    yield from _emit_outside_test(probe, views, "slot", probe.itemsize, "q")
    yield "@q add.u64 count, count, 1; @q mov.b64 address, slot; setp.ne.u64 p, slot, vector_start; @p bra ELEMENT;"
    # A vector that is partly in its storage is not suppressed: it is aligned, so its other part is on the same page.
    yield "" if views else f"setp.lt.u64 p, count, {probe.vector_size}; @p mov.b32 w, {OUTSIDE};"
    for view in views:
        yield probe.emit_parameter_load("s", "storage_start", view.argument_index)
        yield probe.emit_parameter_load("t", "storage_end", view.argument_index)
        yield f"setp.gt.u64 p, vector_end, s; setp.lt.and.u64 p, vector_start, t, p; @p mov.b32 w, {OUTSIDE};"
        yield "setp.ge.and.u64 p, vector_start, s, p; setp.le.and.u64 p, vector_end, t, p;"
        yield f"@p mov.b32 violation, {ViolationKind.OUTSIDE_VIEW:d};"
    if is_store:  # A store that extends from its view into padding may be only a warning, so it is checked for races.
        yield f"setp.eq.u32 p, violation, {ViolationKind.OUTSIDE_VIEW:d}; setp.ne.and.u64 p, address, vector_start, p;"
        yield f"@p mov.b32 w, {INSIDE};"
    yield f"setp.eq.u64 q, count, 0; @q mov.b32 w, {INSIDE};"  # The vector spans two adjacent runs or views.
    if alignment > 1:
        yield f"and.b64 t, vector_start, {alignment - 1}; setp.ne.u64 p, t, 0; @p mov.b32 w, {SUPPRESSED};"
        yield f"setp.lt.and.u64 p, count, {probe.vector_size}, p; @p mov.b32 violation, {ViolationKind.MISALIGNED:d};"
        yield f"@p mov.b64 address, vector_start; @p mov.b64 count, {probe.vector_size};"


def build_bounds_probe(probe: Probe, views: Sequence[View], alignment: int, *, is_store: bool) -> str:
    """Return a probe that checks each vector against `views`, or against the live allocations if `views` is empty."""

    def generate_fragments() -> Iterator[str]:
        range_count, vectors = max(len(views), 1), range(probe.vector_count)
        addresses = [probe.get_address_operand(v) for v in vectors]
        yield f".reg .b64 vector_start, vector_end, start<{range_count}>, end<{range_count}>;"
        yield f".reg .pred invalid<{probe.vector_count}>; .reg .b32 status<{probe.vector_count}>;"
        for n, view in enumerate(views):
            yield probe.emit_parameter_load(f"start{n}", "start", view.argument_index)
            yield probe.emit_parameter_load(f"end{n}", "end", view.argument_index)
        yield "" if views else _emit_allocation_search(probe)
        yield from (f"mov.b32 status{v}, {probe.get_mask_operand(v) if probe.is_masked else INSIDE};" for v in vectors)
        if len(views) == 1 and (views[0].level_count or probe.vector_count > 2):
            yield from _emit_fast_path(probe, views[0], alignment)
        for v, address in enumerate(addresses):
            yield f"setp.ne.u32 q, status{v}, 0; mov.pred invalid{v}, q;"
            yield from _emit_outside_test(probe, views, address, probe.vector_bytes, f"invalid{v}")
            if alignment > 1:
                yield f"and.b64 t, {address}, {alignment - 1}; setp.ne.and.u64 p, t, 0, q;"
                yield f"or.pred invalid{v}, invalid{v}, p;"
        yield from emit_loop_header([f"invalid{v}" for v in vectors], {"address": addresses})
        yield from _emit_vector_classification(probe, views, alignment, is_store)
        yield from (f"setp.eq.u32 p, bit, {1 << v}; @p mov.b32 status{v}, w;" for v in vectors)
        yield "setp.eq.u64 p, count, 0; @p bra NEXT;" + emit_replica_skip(probe, "NEXT")
        yield emit_report_without_entries(probe, None)
        yield LOOP_FOOTER
        yield from (f"mov.b32 ${n}, status{n // probe.vector_size};" for n in range(probe.element_count))

    return assemble_probe(f"bounds: {probe.vector_count} x {probe.vector_bytes} bytes", generate_fragments())
