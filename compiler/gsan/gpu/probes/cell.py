"""PTX that merges an access into the shadow cell of a granule. See shadow/cells.py for the algorithm."""

from __future__ import annotations

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.gsan.gpu.probes.common import Probe, emit_program_index, emit_report
from tritonkit.compiler.gsan.gpu.probes.granules import ShadowUpdate, ValueCheck
from tritonkit.compiler.gsan.gpu.probes.outlining import format_site_constant
from tritonkit.compiler.gsan.gpu.probes.shadow import CellUpdate
from tritonkit.compiler.gsan.shadow.cells import MIXED, OPERATION_MASK, PROGRAM, SHARED, SITE, VALUE
from tritonkit.compiler.gsan.value_tags import CELL_VALUE_WORD
from tritonkit.compiler.gsan.violations import ViolationKind

_VALUE_CHECK = ValueCheck(CELL_VALUE_WORD, "values", "epoch", 0)


def _emit_entry_comparison(first: str, second: str) -> str:
    """Compare the entries in the registers `first` and `second`, and set `s` to the union of their flags.

    `accessors_differ` is set if they represent several programs, and `operations_differ` if several operations.
    """
    return f"""
        xor.b64 t, {first}, {second}; or.b64 s, {first}, {second}; and.b64 s, s, {SHARED | MIXED};
        and.b64 key, t, {PROGRAM.mask}; and.b64 slot, s, {SHARED}; or.b64 key, key, slot;
        setp.ne.u64 accessors_differ, key, 0;
        and.b64 key, t, {OPERATION_MASK}; and.b64 slot, s, {MIXED}; or.b64 key, key, slot;
        setp.ne.u64 operations_differ, key, 0;"""


def _emit_partition_test(partition_sites: range) -> str:
    """Report `old_entry` if it is of this program, as `q` says, and its site is outside `partition_sites`."""
    return f"""
        and.b64 t, old_entry, {SITE.mask}; sub.u64 t, t, {partition_sites.start << SITE.shift};
        setp.ge.u64 p, t, {len(partition_sites) << SITE.shift}; not.pred operations_differ, q;
        and.pred p, p, operations_differ; @p mov.b32 violation, {ViolationKind.PARTITION_OVERLAP:d}; @p bra REPORT;"""


def _emit_conflict_resolution(probe: Probe, update: ShadowUpdate, partition_sites: range | None) -> str:
    """Report a race between `new_entry` and `old_entry`, which are both of this launch, or else flag `cell`.

    `interim_entry` is what the cell held when the flag was stored. Another thread may have written it meanwhile.
    """
    locate_secondary = store_secondary = load_secondary = ""
    if update.shadow.alias_group.has_secondary_accessors:
        load_offset = probe.emit_parameter_load("pointer", "secondary_accessors", update.shadow_index)
        locate_secondary = f"{load_offset} add.u64 pointer, pointer, cell;"
        # The branch makes the flag's atomic wait for this one, so a thread that sees SHARED finds a secondary accessor.
        store_secondary = "atom.relaxed.gpu.global.max.u64 t, [pointer], t; setp.eq.u64 p, t, -1; @p bra NEXT;"
        load_secondary = (
            "ld.relaxed.gpu.global.u64 t, [pointer]; setp.ge.u64 p, t, epoch; @p mov.b64 secondary_entry, t;"
        )
    return f"""
        mov.b64 interim_entry, 0; mov.b64 secondary_entry, 0; mov.b64 count, 1;
        mov.b32 violation, {ViolationKind.PROGRAM_RACE:d}; {locate_secondary}
        {_emit_entry_comparison("new_entry", "old_entry")}
        and.pred p, accessors_differ, operations_differ; @p bra REPORT;
        mov.pred q, accessors_differ; or.pred p, accessors_differ, operations_differ;
        setp.eq.and.u64 p, s, 0, p; @!p bra NO_CONFLICT;
        max.u64 merged, new_entry, old_entry; min.u64 t, new_entry, old_entry;
        @accessors_differ bra SET_SHARED;
        and.b64 t, t, {SITE.mask}; shr.u64 t, t, {SITE.shift}; or.b64 t, t, {MIXED};
        and.b64 merged, merged, {~VALUE.mask}; or.b64 merged, merged, t;
        bra STORE_FLAG;
    SET_SHARED:
        {store_secondary}
        or.b64 merged, merged, {SHARED};
    STORE_FLAG:
        atom.relaxed.gpu.global.max.u64 interim_entry, [cell], merged;
        {_emit_entry_comparison("merged", "interim_entry")}
        and.pred p, accessors_differ, operations_differ; @p bra REPORT;
    NO_CONFLICT:
        {_emit_partition_test(partition_sites) if partition_sites else ""}
        {"@!q bra NEXT;" if update.access_kind is AccessKind.STORE else "bra NEXT;"}
        mov.b32 violation, {ViolationKind.SAME_VALUE_RACE:d}; mov.b64 interim_entry, 0;
    REPORT:
        {load_secondary}
        {emit_report(probe)}"""


def build_cell_update(probe: Probe, update: ShadowUpdate, partition_sites: range | None = None) -> CellUpdate:
    """Return the update that detects races between programs, and overlaps with sites outside `partition_sites`."""
    entries_ptx = f"""
        {emit_program_index(probe)} cvt.u64.u32 s, program; shl.b64 s, s, {PROGRAM.shift}; or.b64 s, s, epoch;
        or.b64 programs_entry, s, {format_site_constant(update.entry, 64)};
        or.b64 programs_unique, programs_entry, {format_site_constant(MIXED | probe.site_index, 64)};"""
    return CellUpdate(
        name="programs",
        shadow_update=update,
        value_check=_VALUE_CHECK,
        offset_parameter=None,
        atomic="max.u64",
        replica_bits=probe.replica_bits,
        entries_ptx=entries_ptx,
        collision_ptx="@p mov.b64 new_entry, programs_unique;",  # The short hash would give a same-value race.
        conflict_ptx=_emit_conflict_resolution(probe, update, partition_sites),
    )
