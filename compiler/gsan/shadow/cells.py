"""The shadow cell: a 64-bit entry that records which programs accessed a granule of memory in this launch, and how.

Its fields are, from the most significant bit:

    | epoch | MIXED | kind | SHARED | program | site | value |

An operation is a load, an atomic, or a store of one particular value. A granule has a race exactly if two of its
accesses differ in both program and operation. Until then, all its accesses have the same operation or the same program,
so one access and a flag describe them all:

- SHARED: several programs performed this operation. A second word, the secondary accessor, holds another one's entry.
- MIXED: this program performed several operations. The value field holds the site of another of them.

Otherwise the value field holds the top bits of the stored value's hash; value_tags.py makes the comparison exact.

Entries are merged by taking the maximum, which is one atomic and preserves a flag against unflagged entries. An entry
of an earlier launch has a smaller epoch and is overwritten, so the shadow needs no clearing between launches.
"""

from typing import NamedTuple

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.gsan.shadow.bit_field import WORD_BITS, pack_fields

VALUE, SITE, PROGRAM, _SHARED, KIND, _MIXED, EPOCH = pack_fields(16, 14, 25, 1, 2, 1, 5)
SHARED, MIXED = _SHARED.mask, _MIXED.mask
OPERATION_MASK = KIND.mask | VALUE.mask
MAX_SITES, MAX_PROGRAMS = SITE.value_count, PROGRAM.value_count

CELL_BYTES = WORD_BITS // 8
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # The multiplier of every hash.


def encode_entry(site_index: int, kind: AccessKind, second_site_index: int | None = None) -> int:
    """Return the entry bits that are the same for all programs. `second_site_index` makes the entry `MIXED`."""
    entry = KIND.encode(kind) | SITE.encode(site_index)
    return entry if second_site_index is None else entry | MIXED | VALUE.encode(second_site_index)


def has_value_hash(entry: int) -> bool:
    """Return whether `entry` is of a store, and its value field holds the hash of the stored value."""
    return KIND.decode(entry) == AccessKind.STORE and not entry & MIXED


class AccessRecord(NamedTuple):
    program: int | None
    site: int
    value: int | None  # The hash of the stored value, unless the entry is `MIXED`.


def decode_entry(entry: int) -> list[AccessRecord]:
    """Return the accesses that `entry` records: two if it is `MIXED`, otherwise one."""
    program, site = PROGRAM.decode(entry), SITE.decode(entry)
    if entry & MIXED:
        return [AccessRecord(program, site, None), AccessRecord(program, VALUE.decode(entry), None)]
    return [AccessRecord(program, site, VALUE.decode(entry))]
