"""The layout of the trace buffer: one row of 64-bit words for each warp.

    | record count | rest of the summary | records ... |

The summary has a fixed size. A warp keeps it in registers and stores it on exit. A record is one clock reading; a warp
appends records while it runs, up to the row's capacity, either to its row or to a copy of the row in shared memory. Row
0 belongs to no warp: the warps that sampling excludes write their summary there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

WORD_BYTES = 8
RECORD_COUNT_WORD = 0
ALL_WARPS_MASK = (1 << 32) - 1


@dataclass(frozen=True)
class BufferFormat:
    """The properties of the buffer that are compiled into the device code."""

    summary_words: int
    has_records: bool
    in_shared: bool
    skips_programs: bool = False
    skips_warps: bool = False
    parallel: bool = True  # Each warp copies its own row out of shared memory; otherwise one thread copies all.


class TraceParameters(NamedTuple):
    """The extra kernel arguments that a launch passes to the device code, in this order."""

    address: int
    capacity: int
    warps: int  # Per block, over all partitions.
    shared_offset: int
    every_program: int
    warp_mask: int


@dataclass(frozen=True)
class BufferShape:
    """The dimensions of the buffer of one launch."""

    format: BufferFormat
    programs: int
    blocks: int  # Per program.
    warps: int  # Per block.
    capacity: int  # Records per warp.
    every_program: int = 1  # The sampling period.

    @property
    def row_words(self) -> int:
        return self.format.summary_words + self.capacity

    @property
    def row_count(self) -> int:
        return -(-self.programs // self.every_program) * self.blocks * self.warps

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.row_words * WORD_BYTES * self.format.in_shared

    def allocate_buffer(self, device_index: int, *, zeroed: bool) -> torch.Tensor:
        allocate = torch.zeros if zeroed else torch.empty
        return allocate((1 + self.row_count, self.row_words), dtype=torch.int64, device=device_index)

    def get_row_owners(self, row_indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the program id and the warp index of each of `row_indices`, which do not count row 0.

        Warp indices continue across the blocks of a cluster.
        """
        warps_per_program = self.blocks * self.warps
        return row_indices // warps_per_program * self.every_program, row_indices % warps_per_program
