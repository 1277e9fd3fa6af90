"""Violations: the raw records that the GPU and CPU backends produce, and that `diagnostics.py` turns into findings."""

import enum
from typing import NamedTuple


class ViolationKind(enum.IntEnum):
    """The values are written to the report buffer by the PTX probes."""

    OUTSIDE_STORAGE = 1  # Outside both the view and its storage.
    PROGRAM_RACE = 2
    SAME_VALUE_RACE = 3
    THREAD_RACE = 4
    SPIN_TIMEOUT = 5
    UNINITIALIZED_READ = 6
    OUTSIDE_VIEW = 7  # Outside the view, but inside its storage.
    MISALIGNED = 8
    CONDITION = 9  # Of a check. `checks/registry.py` defines its `site_index` and `address`.
    PARTITION_OVERLAP = 10  # Two partitions of one program store to one granule. Barriers may order them.


class Violation(NamedTuple):
    kind: ViolationKind
    site_index: int
    program: int  # The linear program index.
    address: int
    entries: tuple[int, ...]
    """Shadow entries that include both sides of a race. For `THREAD_RACE`, `entries[0]` packs the low halves of two
    thread cells: that of this access in bits 0-31, and that of the earlier access in bits 32-63."""
    occurrence_count: int
