"""PTX that locates the shadow cell of each granule that a probe covers, and hashes the value stored to the granule.

A granule may span the vectors of several lanes of a warp. Those lanes add their partial hashes, and divide their
granules among themselves: 8 lanes with 8 vectors each update one cell each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.gsan.gpu import report_buffer
from tritonkit.compiler.gsan.gpu.probes.common import (
    MAX_HASH_ATTEMPTS,
    NO_UNROLL,
    Probe,
    emit_flag_store,
    emit_replica_skip,
)
from tritonkit.compiler.gsan.plan import ShadowPlan
from tritonkit.compiler.gsan.shadow import cells
from tritonkit.compiler.gsan.shadow.cells import GOLDEN_RATIO
from tritonkit.compiler.gsan.value_tags import WORD_MULTIPLIER, ValueWord

_OFFSET_WEIGHTS = (1 << 8, 1 << 16, *(pow(GOLDEN_RATIO, bit, 1 << 64) & ~7 | 3 for bit in range(2, 16)))
"""The factor by which each bit of a byte's offset in its granule multiplies the byte in the hash.

The hash is linear, so it does not depend on how the granule is divided among lanes. A factor is 3 modulo 8, so that
differences of products keep all but a few bits.
"""


@dataclass(frozen=True)
class ShadowUpdate:
    """How one site updates the shadow of its alias group."""

    shadow_index: int
    shadow: ShadowPlan
    entry: int  # The bits of the site's entries that are known at compile time.
    granule_lanes: tuple[int, ...] = ()  # See `GranuleSplit.lanes`.

    @property
    def granule_bytes(self) -> int:
        return self.shadow.granule_bytes

    @property
    def is_segmented(self) -> bool:
        return self.shadow.spacing_bytes < self.granule_bytes

    @property
    def access_kind(self) -> AccessKind:
        return AccessKind(cells.KIND.decode(self.entry))

    @property
    def needs_value(self) -> bool:
        return cells.has_value_hash(self.entry)


class ValueCheck(NamedTuple):
    """How a probe uses its value word. See value_tags.py."""

    word: ValueWord
    offset_parameter: str  # Holds the word's byte offset from the cell.
    tag_register: str  # Holds the word's bits above the hash.
    hash_bias: int  # Added to the short hash.

    def emit_entry(self, result: str, base_entry: str, hash: str) -> str:
        """Set `result` to `base_entry` with the short form of `hash`."""
        return f"""
            shr.u64 t, {hash}, {64 - self.word.short_bits}; add.u64 t, t, {self.hash_bias};
            or.b64 {result}, {base_entry}, t;"""

    def _emit_word(self, hash: str) -> str:
        return f"shr.u64 s, {hash}, {64 - self.word.hash_bits}; or.b64 s, s, {self.tag_register};"

    def emit_exchange(self, probe: Probe, update: ShadowUpdate, n: int, predicate: str, result: str) -> str:
        """Exchange the value word of granule `n` if `predicate` holds, and set `result` to its old value or else 0."""
        return f"""
            {self._emit_word(f"hash{n}")} {probe.emit_parameter_load("t", self.offset_parameter, update.shadow_index)}
            add.u64 t, t, cell{n}; mov.b64 {result}, 0;
            @{predicate} atom.relaxed.gpu.global.exch.b64 {result}, [t], s;"""

    def emit_collision_test(self, hash: str, old_word: str) -> str:
        """Set `p` if the value word `old_word` has the short form of `hash`, but another hash."""
        return f"""
            {self._emit_word(hash)} xor.b64 t, {old_word}, s; sub.u64 t, t, 1;
            setp.lt.u64 p, t, {self.word.collision_mask};"""


def _unpack_stored_words(probe: Probe, vector_index: int) -> tuple[list[str], list[str]]:
    """Return the 32-bit registers that hold a vector's stored bytes, and the instructions that set them."""
    operand_count = probe.vector_bytes // probe.stored_operand_bytes
    first_operand = probe.element_count * (2 + probe.is_masked) + vector_index * operand_count
    operands = [f"${first_operand + n}" for n in range(operand_count)]
    if probe.stored_operand_bytes == 8:
        instructions = [f"mov.b64 {{word{2 * n}, word{2 * n + 1}}}, {operand};" for n, operand in enumerate(operands)]
        return [f"word{n}" for n in range(2 * operand_count)], instructions
    if probe.stored_operand_bytes == 1 and operand_count == 2:
        return ["word0"], [f"bfi.b32 word0, {operands[1]}, {operands[0]}, 8, 8;"]
    return operands, []


def _emit_value_hash(words: list[str], offset: int, granule_bytes: int, result: str) -> Iterator[str]:
    """Set `result` to a 64-bit hash of the granule at byte `offset` of `words`. Its top bits depend on every byte."""
    if granule_bytes <= 4:
        word = words[offset // 4]
        if granule_bytes == 4:
            yield f"mul.lo.u32 u, {word}, {WORD_MULTIPLIER};"
        else:
            yield f"shr.u32 u, {word}, {offset % 4 * 8};"
        yield f"cvt.u64.u32 {result}, u; shl.b64 {result}, {result}, {64 - 8 * granule_bytes};"
        return
    yield f"mov.b64 {result}, 0;"
    for n, word in enumerate(words[offset // 4 : (offset + granule_bytes) // 4]):
        weights = (weight for bit, weight in enumerate(_OFFSET_WEIGHTS) if 4 * n >> bit & 1)
        yield f"cvt.u64.u32 s, {word};"
        yield f"mad.lo.u64 {result}, s, {math.prod(weights, start=GOLDEN_RATIO) % (1 << 64)}, {result};"


def _emit_lane_test(lane_bit: int) -> str:
    return f"mov.u32 u, %tid.x; and.b32 u, u, {lane_bit}; setp.ne.u32 p, u, 0;"


def _emit_pair_exchange(name: str, operation: str, n: int, even: int, odd: int, lane_bit: int) -> Iterator[str]:
    """Set register `n` of the array `name` to the `operation` of two lanes' `odd` registers if `p`, or their `even`."""
    type, sent, words = ("b64", "s", "uw") if operation.endswith("64") else ("b32", "u", "u")
    yield f"selp.{type} {sent}, {name}{even}, {name}{odd}, p; selp.{type} {name}{n}, {name}{odd}, {name}{even}, p;"
    yield "mov.b64 {u, w}, s;" * (sent == "s")
    yield from (f"shfl.sync.bfly.b32 {word}, {word}, {lane_bit}, 31, -1;" for word in words)
    yield "mov.b64 s, {u, w};" * (sent == "s")
    yield f"{operation} {name}{n}, {name}{n}, {sent};"


def _emit_lane_reduction(probe: Probe, update: ShadowUpdate) -> Iterator[str]:
    """Turn the `address`, `mask` and `hash` of each vector into those of each granule that this lane updates.

    In each step a lane keeps one of every two vectors, and sends the other's hash to the lane that keeps that one.
    """
    count, has_hashes, idle_lanes = probe.vector_count, probe.stored_operand_bytes, 0
    if has_hashes:
        yield "mov.b64 s, 1;"
        for bit, lane_bit in enumerate(update.granule_lanes, probe.vector_bytes.bit_length() - 1):
            yield f"{_emit_lane_test(lane_bit)} @p mul.lo.u64 s, s, {_OFFSET_WEIGHTS[bit]};"
        yield from (f"mul.lo.u64 hash{n}, hash{n}, s;" for n in range(count))
    for lane_bit in update.granule_lanes:
        yield _emit_lane_test(lane_bit)
        for n in range(max(count // 2, 1)):
            even, odd = 2 * n, min(2 * n + 1, count - 1)
            if update.is_segmented:  # Only the first lane has the segment's address, and masks differ between lanes.
                yield from _emit_pair_exchange("address", "min.u64", n, even, odd, lane_bit)
                yield from _emit_pair_exchange("mask", "or.b32", n, even, odd, lane_bit)
            else:
                yield f"selp.b64 address{n}, address{odd}, address{even}, p;"
                yield f"selp.b32 mask{n}, mask{odd}, mask{even}, p;"
            if has_hashes:
                yield from _emit_pair_exchange("hash", "add.u64", n, even, odd, lane_bit)
        if count == 1:
            idle_lanes |= lane_bit
        count = max(count // 2, 1)
    if idle_lanes:
        yield f"{_emit_lane_test(idle_lanes)} selp.b32 mask0, 0, mask0, p;"
    if not update.is_segmented:
        yield from (f"and.b64 address{n}, address{n}, {-update.granule_bytes};" for n in range(count))


def _emit_cell_lookup(probe: Probe, update: ShadowUpdate, n: int) -> str:
    """Find or insert granule `n` in a hashed shadow, whose keys precede its cells.

    Runs of 32 granules get adjacent slots, so that a warp's updates still coalesce.
    """
    shadow = update.shadow
    return f"""
        mov.b64 cell{n}, 0; @!active{n} bra LOOKUP_DONE{n};
        or.b64 key, address{n}, epoch; shr.u64 slot, address{n}, {shadow.spacing_bytes.bit_length() - 1};
        shr.u64 s, slot, 5; mul.lo.u64 s, s, {GOLDEN_RATIO}; shr.u64 t, s, 29; xor.b64 s, s, t;
        mul.lo.u64 s, s, {GOLDEN_RATIO}; shr.u64 step, s, 16; or.b64 step, step, 1; shr.u64 s, s, 32;
        add.u64 slot, slot, s; mov.u32 attempts, 0; {probe.emit_parameter_load("count", "slots", update.shadow_index)}
    LOOKUP{n}: {NO_UNROLL}
        sub.u64 t, count, 1; and.b64 slot, slot, t; mad.lo.u64 pointer, slot, {shadow.cell_stride}, base;
        mad.lo.u64 cell{n}, {1 if shadow.is_interleaved else "count"}, 8, pointer;
        ld.relaxed.gpu.global.u64 s, [pointer]; setp.lt.u64 p, s, epoch;
        mov.b64 t, s; @p atom.relaxed.gpu.global.cas.b64 t, [pointer], s, key;
        setp.eq.and.u64 p, t, s, p; setp.eq.or.u64 p, t, key, p; @p bra LOOKUP_DONE{n};
        add.u64 slot, slot, step;
        add.u32 attempts, attempts, 1; setp.lt.u32 p, attempts, {MAX_HASH_ATTEMPTS}; @p bra LOOKUP{n};
        {emit_flag_store(probe, report_buffer.SHADOW_FULL_OFFSET)}
        setp.ne.u32 active{n}, 0, 0;
    LOOKUP_DONE{n}:"""


def count_granules(probe: Probe, update: ShadowUpdate) -> int:
    """Return how many granules a thread updates."""
    return max(probe.vector_count * probe.vector_bytes // update.granule_bytes, 1)


def emit_granules(probe: Probe, update: ShadowUpdate) -> Iterator[str]:
    """Load `epoch`, and set `active`, `address`, `cell` and `hash` for each granule. Replicas branch to `DONE`."""
    granule_bytes, part_bytes = update.granule_bytes, min(update.granule_bytes, probe.vector_bytes)
    count, part_count = count_granules(probe, update), probe.vector_count * probe.vector_bytes // part_bytes
    yield f"""
        .reg .b64 epoch, base, cell<{count}>, hash<{part_count}>, address<{part_count}>; .reg .pred active<{count}>;
        .reg .b32 mask<{part_count}>, word<{max(probe.vector_bytes // 4, 1)}>;"""
    for n in range(part_count):
        vector_index, offset = divmod(n * part_bytes, probe.vector_bytes)
        yield f"mov.b32 mask{n}, {probe.get_mask_operand(vector_index)};"
        yield f"add.u64 address{n}, {probe.get_address_operand(vector_index)}, {offset};"
        if probe.stored_operand_bytes:
            words, instructions = _unpack_stored_words(probe, vector_index)
            yield from (*instructions, *_emit_value_hash(words, offset, granule_bytes, f"hash{n}"))
    if update.granule_lanes:
        yield from _emit_lane_reduction(probe, update)
    yield emit_replica_skip(probe, "DONE")
    yield probe.emit_parameter_load("epoch", "epoch") + probe.emit_parameter_load("base", "cells", update.shadow_index)
    for n in range(count):
        yield f"setp.ne.u32 active{n}, mask{n}, 0;"
        if update.shadow.is_hashed:
            yield _emit_cell_lookup(probe, update, n)
        else:
            yield f"shr.u64 t, address{n}, {update.shadow.spacing_bytes.bit_length() - 1};"
            yield f"mad.lo.u64 cell{n}, t, {update.shadow.cell_stride}, base;"
