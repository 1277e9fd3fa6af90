"""PTX that merges an access into the thread cell of a granule. See shadow/threads.py for the algorithm."""

from __future__ import annotations

from tritonkit.compiler.gsan.gpu.probes.common import NO_UNROLL, Probe, emit_program_index, emit_report
from tritonkit.compiler.gsan.gpu.probes.granules import ShadowUpdate, ValueCheck
from tritonkit.compiler.gsan.gpu.probes.outlining import format_site_constant
from tritonkit.compiler.gsan.gpu.probes.shadow import CellUpdate
from tritonkit.compiler.gsan.shadow.cells import KIND
from tritonkit.compiler.gsan.shadow.threads import (
    BARRIER_EPOCH,
    EPOCHS_MASK,
    LOAD_BITS,
    LOADED,
    OPERATION_MASK,
    PRIORITY_MASK,
    PROGRAM_STRIDE,
    SHARED,
    SITE,
    THREAD,
    UNIQUE_VALUE,
    VALUE,
    get_warp_mask,
)
from tritonkit.compiler.gsan.value_tags import THREAD_VALUE_WORD
from tritonkit.compiler.gsan.violations import ViolationKind

_WARP_MASK = get_warp_mask(32)
_VALUE_CHECK = ValueCheck(THREAD_VALUE_WORD, "thread_values", "tag", 1)


def _emit_entry_merge(probe: Probe) -> str:
    """Report a race between `new_entry` and the `old_entry` that it replaced in `cell`, or else store their merge.

    Storing the merged entry may displace another thread's entry, so the fragment loops.
    """
    return f"""
    MERGE: {NO_UNROLL}
        xor.b64 t, new_entry, old_entry; and.b64 s, t, {EPOCHS_MASK}; setp.ne.u64 p, s, 0; @p bra NEXT;
        and.b64 key, old_entry, {KIND.mask}; setp.eq.u64 p, key, {LOAD_BITS};
        selp.b64 s, {_WARP_MASK}, {THREAD.mask}, p; and.b64 s, s, t;
        or.b64 slot, new_entry, old_entry; and.b64 slot, slot, {SHARED}; or.b64 s, s, slot;
        setp.ne.u64 accessors_differ, s, 0;
        and.b64 s, t, {OPERATION_MASK}; setp.ne.u64 operations_differ, s, 0;
        and.pred p, accessors_differ, operations_differ; @p bra REPORT;
        or.b64 slot, new_entry, old_entry; and.b64 slot, slot, {LOADED}; and.b64 s, t, {_WARP_MASK};
        setp.ne.u64 p, slot, 0; setp.ne.and.u64 p, s, 0, p; @p bra REPORT;
        and.b64 t, old_entry, {PRIORITY_MASK}; and.b64 s, new_entry, {PRIORITY_MASK}; setp.gt.u64 p, t, s;
        and.b64 s, new_entry, {KIND.mask};
        selp.b64 merged, old_entry, new_entry, p; or.b64 merged, merged, slot;
        setp.eq.and.u64 p, key, {LOAD_BITS}, operations_differ; @p or.b64 merged, merged, {LOADED};
        min.u64 s, s, key; setp.gt.and.u64 p, s, {LOAD_BITS}, operations_differ;
        bfe.u64 s, merged, {THREAD.shift}, {THREAD.width}; or.b64 s, s, {UNIQUE_VALUE};
        @p bfi.b64 merged, s, merged, {VALUE.shift}, {VALUE.width};
        @accessors_differ or.b64 merged, merged, {SHARED};
        setp.eq.u64 p, merged, new_entry; @p bra NEXT;
        mov.b64 new_entry, merged; atom.relaxed.gpu.global.exch.b64 old_entry, [cell], new_entry;
        bra MERGE;
    REPORT:
        mov.b32 violation, {ViolationKind.THREAD_RACE:d}; mov.b64 count, 1;
        mov.b64 interim_entry, 0; mov.b64 secondary_entry, 0;
        and.b64 new_entry, new_entry, {THREAD.mask}; shl.b64 t, old_entry, 32; or.b64 new_entry, new_entry, t;
        and.b64 old_entry, old_entry, {SITE.mask};
        {emit_report(probe)}"""


def build_thread_cell_update(probe: Probe, update: ShadowUpdate, skipped_thread_bits: int) -> CellUpdate:
    """Return the update that detects races between the threads of one CTA. A granule's first lane stands for all."""
    load_barrier_count = f"mov.b64 {{u, w}}, {probe.get_clock_operand()};" if probe.clock_count else "mov.b32 w, 0;"
    entries_ptx = f"""
        {emit_program_index(probe, per_cta=True)} {load_barrier_count}
        mad.lo.u32 w, program, {PROGRAM_STRIDE}, w; and.b32 w, w, {BARRIER_EPOCH.max_value};
        cvt.u64.u32 tag, w; shl.b64 tag, tag, {THREAD_VALUE_WORD.hash_bits}; or.b64 tag, tag, epoch;
        mad.wide.u32 s, w, {BARRIER_EPOCH.encode(1)}, epoch; or.b64 s, s, {format_site_constant(update.entry, 64)};
        mov.u32 u, %tid.x; and.b32 u, u, {THREAD.max_value & ~sum(update.granule_lanes)};
        mad.wide.u32 threads_entry, u, {THREAD.encode(1)}, s;
        or.b32 u, u, {UNIQUE_VALUE}; cvt.u64.u32 s, u; or.b64 threads_unique, threads_entry, s;"""
    return CellUpdate(
        name="threads",
        shadow_update=update,
        value_check=_VALUE_CHECK,
        offset_parameter="threads",
        atomic="exch.b64",
        replica_bits=skipped_thread_bits,
        entries_ptx=entries_ptx,
        collision_ptx="",
        conflict_ptx=_emit_entry_merge(probe),
    )
