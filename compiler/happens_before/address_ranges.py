"""The byte ranges of global memory that one program has accessed, for happens-before queries."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from tritonkit.compiler.happens_before.vector_clock import Clock, Timestamp

_LINE_BITS = 8

AddressRange = tuple[int, int]


def _get_line_indices(start: int, end: int) -> range:
    return range(start >> _LINE_BITS, (end - 1 >> _LINE_BITS) + 1)


class RangeHistory:
    """Accessed ranges, indexed by access class and by 256-byte line.

    The accesses of one site complete in order, so only its last access to each range is kept.
    """

    def __init__(self) -> None:
        self._accesses_by_line: dict[tuple[Hashable, int], dict[tuple[int, int, int], Timestamp]] = defaultdict(dict)

    def add_access(
        self, access_class: Hashable, site: int, ranges: Iterable[AddressRange], completion: Timestamp
    ) -> None:
        for start, end in ranges:
            for line in _get_line_indices(start, end):
                self._accesses_by_line[access_class, line][site, start, end] = completion

    def find_unordered_accesses(
        self, access_class: Hashable, ranges: Iterable[AddressRange], clock: Clock
    ) -> Iterator[tuple[int, int]]:
        """Yield the site and an overlapping address of each unordered access of `access_class`.

        An access is unordered if it overlaps one of `ranges` and its completion does not precede `clock`.
        """
        for start, end in ranges:
            for line in _get_line_indices(start, end):
                for (site, low, high), completion in self._accesses_by_line.get((access_class, line), {}).items():
                    if low < end and start < high and not completion.precedes(clock):
                        yield site, max(low, start)
