"""The probe that merges an access into the shadow cell and the thread cell of each granule.

An atomic takes about a microsecond to return, so the probe issues all of them before it reads a result. It therefore
learns of a collision of short hashes only after it has stored the short hash, and then repeats the access as one that
differs from all others.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tritonkit.compiler.gsan.gpu.probes.common import NO_UNROLL, Probe, assemble_probe, emit_loop_header
from tritonkit.compiler.gsan.gpu.probes.granules import ShadowUpdate, ValueCheck, count_granules, emit_granules

_LABEL = re.compile(r"\b([A-Z_]+):")


class CellUpdate(NamedTuple):
    """The PTX that is particular to one kind of cell. Its registers and labels start with `name`."""

    name: str
    shadow_update: ShadowUpdate
    value_check: ValueCheck
    offset_parameter: str | None  # Holds the cell's byte offset from the granule's shadow cell.
    atomic: str  # The operation and type of the `atom` instruction.
    replica_bits: int  # As in `Probe`.
    entries_ptx: str  # Sets `NAME_entry` to the entry without a hash, and `NAME_unique` to that of a unique value.
    collision_ptx: str  # Runs before `conflict_ptx`. `p` tells whether short hashes have collided.
    conflict_ptx: str  # Resolves `new_entry` and `old_entry`, which are both of this launch. May branch to `NEXT`.

    def has_hash(self, probe: Probe) -> bool:
        return bool(probe.stored_operand_bytes) and self.shadow_update.needs_value

    def has_value_word(self, probe: Probe) -> bool:
        return self.has_hash(probe) and self.value_check.word.is_needed(self.shadow_update.granule_bytes)

    def emit_entry(self, probe: Probe, hash: str) -> str:
        """Set `new_entry` to the entry of a granule. A store without value operands differs from all others."""
        if self.has_hash(probe):
            return self.value_check.emit_entry("new_entry", f"{self.name}_entry", hash)
        return f"mov.b64 new_entry, {self.name}_{'unique' if self.shadow_update.needs_value else 'entry'};"

    def emit_cell_address(self, probe: Probe, shadow_cell: str) -> str:
        if not self.offset_parameter:
            return f"mov.b64 cell, {shadow_cell};"
        load_offset = probe.emit_parameter_load("t", self.offset_parameter, self.shadow_update.shadow_index)
        return f"{load_offset} add.u64 cell, {shadow_cell}, t;"


def _emit_atomics(probe: Probe, update: CellUpdate) -> Iterator[str]:
    """Set `NAME_old` and `NAME_word` of each granule to the old values of its cell and its value word."""
    name, count = update.name, count_granules(probe, update.shadow_update)
    yield f".reg .b64 {name}_entry, {name}_unique, {name}_old<{count}>, {name}_word<{count}>;"
    yield update.entries_ptx
    yield f"mov.u32 w, %tid.x; and.b32 w, w, {update.replica_bits & ~probe.replica_bits};"
    for n in range(count):
        yield f"setp.eq.and.u32 q, w, 0, active{n};"
        if update.has_value_word(probe):
            yield update.value_check.emit_exchange(probe, update.shadow_update, n, "q", f"{name}_word{n}")
        yield update.emit_entry(probe, f"hash{n}") + update.emit_cell_address(probe, f"cell{n}")
        yield f"mov.b64 {name}_old{n}, 0; @q atom.relaxed.gpu.global.{update.atomic} {name}_old{n}, [cell], new_entry;"


def _emit_conflict_loop(probe: Probe, update: CellUpdate) -> Iterator[str]:
    """Resolve each granule that this launch had accessed before."""
    name, granules = update.name, range(count_granules(probe, update.shadow_update))
    sources = {"address": "address", "cell": "cell", "old_entry": f"{name}_old"}
    sources |= {"hash": "hash"} if update.has_hash(probe) else {}
    sources |= {"old_word": f"{name}_word"} if update.has_value_word(probe) else {}
    for n in granules:
        yield f"setp.ge.u64 active{n}, {name}_old{n}, epoch;"
        yield f"setp.ge.or.u64 active{n}, {name}_word{n}, epoch, active{n};" * update.has_value_word(probe)
    yield from emit_loop_header(
        [f"active{n}" for n in granules],
        {register: [f"{source}{n}" for n in granules] for register, source in sources.items()},
    )
    yield update.emit_cell_address(probe, "cell") + update.emit_entry(probe, "hash")
    if update.has_value_word(probe):
        yield f"""
            {update.value_check.emit_collision_test("hash", "old_word")}
            mov.pred has_collided, p; {update.collision_ptx}
        RESOLVE: {NO_UNROLL}
            setp.lt.u64 p, old_entry, epoch; @p bra NEXT;
            {update.conflict_ptx}
        NEXT:
            @!has_collided bra RESOLVED; setp.ne.u32 has_collided, 0, 0; mov.b64 new_entry, {name}_unique;
            atom.relaxed.gpu.global.{update.atomic} old_entry, [cell], new_entry; bra RESOLVE;
        RESOLVED:"""
    else:
        yield f"{update.conflict_ptx}\nNEXT:"
    yield "setp.ne.u32 p, pending, 0; @p bra LOOP; DONE:"


def _prefix_labels(ptx: str, prefix: str) -> str:
    return re.sub(rf"\b({'|'.join(_LABEL.findall(ptx))})\b", rf"{prefix.upper()}_\1", ptx)


def build_shadow_probe(probe: Probe, updates: Sequence[CellUpdate]) -> str:
    """Return a probe that detects races through `updates`, which are of one shadow."""
    shadow_update = updates[0].shadow_update

    def generate_fragments() -> Iterator[str]:
        yield ".reg .b64 cell, hash, old_word, tag, merged; .reg .pred has_collided;"
        yield from emit_granules(probe, shadow_update)
        for update in updates:
            yield from _emit_atomics(probe, update)
        for update in updates:
            yield _prefix_labels("\n".join(_emit_conflict_loop(probe, update)), update.name)
        yield from ("DONE:", probe.zero_results_ptx)

    title = f"{count_granules(probe, shadow_update)} x {shadow_update.granule_bytes} bytes"
    return assemble_probe(f"shadow: {title}, {' and '.join(update.name for update in updates)}", generate_fragments())
