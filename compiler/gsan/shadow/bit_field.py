"""Bit fields of a 64-bit shadow word, from which the PTX probes and the NumPy code take their shifts and masks."""

import functools
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

WORD_BITS = 64


@dataclass(frozen=True)
class BitField:
    """Bits `shift` to `shift + width - 1` of a word. The methods take Python integers or arrays of uint64."""

    shift: int
    width: int

    @functools.cached_property
    def value_count(self) -> int:
        return 1 << self.width

    @functools.cached_property
    def max_value(self) -> int:
        return self.value_count - 1

    @functools.cached_property
    def mask(self) -> int:
        return self.max_value << self.shift

    def encode[T: (int, NDArray[Any])](self, value: T) -> T:
        """Return a word with `value` in this field. `value` must not exceed `max_value`."""
        return value << self.shift

    def decode[T: (int, NDArray[Any])](self, word: T) -> T:
        return (word & self.mask) >> self.shift

    def replace[T: (int, NDArray[Any])](self, word: T, value: T) -> T:
        """Return `word` with this field set to `value`."""
        return word & (~self.mask % (1 << WORD_BITS)) | self.encode(value)


def pack_fields(*widths: int, total_bits: int = WORD_BITS) -> list[BitField]:
    """Return adjacent fields with `widths`, least significant first. They must fill the low `total_bits` bits."""
    if sum(widths) != total_bits:
        raise ValueError(f"the field widths {widths} add up to {sum(widths)} bits, not {total_bits}")
    return [BitField(sum(widths[:index]), width) for index, width in enumerate(widths)]
