"""Value hashes, which tell whether two stores to one granule wrote the same value.

A shadow cell has room for only the top bits of a value's hash. Each store therefore also exchanges the hash into a
*value word* next to the cell:

     63   59
    | epoch | barrier epoch, for a thread cell | hash |

If the previous hash has the same top bits but differs below them, the short hashes collide, and the store is recorded
as different from all others. In any sequence of stores that are not all equal, two consecutive ones differ, so either
the cell or the value word detects the difference.

The hash is injective for granules of up to 4 bytes. Wider granules keep 59 bits of it, or 33 next to a thread cell.
"""

from typing import NamedTuple

import numpy as np

from tritonkit.compiler.executor.values import Array, to_bits
from tritonkit.compiler.gsan.shadow.cells import EPOCH, GOLDEN_RATIO, VALUE

WORD_MULTIPLIER = GOLDEN_RATIO >> 32 | 1
SHORT_HASH_BITS = 9
"""The hash width in a thread cell and in the sync log. The hash is biased by 1, so that 0 means no value."""


class ValueWord(NamedTuple):
    """The bit layout of a value word."""

    hash_bits: int
    short_bits: int  # The top bits of the hash, which the shadow cell holds.

    @property
    def collision_mask(self) -> int:
        """The hash bits below the short hash. Two value words collide if they differ, and only in these bits."""
        return (1 << self.hash_bits - self.short_bits) - 1

    def is_needed(self, granule_bytes: int) -> bool:
        return 8 * granule_bytes > self.short_bits

    def exchange_hashes(self, words: Array, indices: Array, hashes: Array, tags: Array | int) -> Array:
        """Store `hashes` in `words[indices]`, and return the collision mask. `tags` has the bits above the hash."""
        entries, previous_entries = hashes >> 64 - self.hash_bits | tags, words[indices]
        words[indices] = entries
        # A difference of 0 wraps around. Elements of one access may share an index, so the words are read again.
        differences = np.minimum((previous_entries ^ entries) - 1, (words[indices] ^ entries) - 1)
        collisions: Array = differences < self.collision_mask
        return collisions


CELL_VALUE_WORD = ValueWord(EPOCH.shift, VALUE.width)
SYNC_LOG_VALUE_WORD = ValueWord(EPOCH.shift, SHORT_HASH_BITS)
THREAD_VALUE_WORD = ValueWord(33, SHORT_HASH_BITS)


def hash_values(stored: Array, granule_bytes: int) -> Array:
    """Return a 64-bit hash of each granule of `stored`. `granule_bytes` is at most 8."""
    values = np.ascontiguousarray(to_bits(stored)).view(f"u{granule_bytes}")
    multiplier = {4: WORD_MULTIPLIER, 8: GOLDEN_RATIO}.get(granule_bytes, 1)
    hashes: Array = (values * multiplier).astype(np.uint64) << 64 - 8 * granule_bytes
    return hashes
