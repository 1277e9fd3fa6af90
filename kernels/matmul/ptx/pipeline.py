"""Removes instructions from the PTX of a kernel's pipeline, for a direct launch.

The kernel must have a ring buffer of stages, with one array of `full` barriers followed by one of `empty` barriers. Its
loads use two descriptors, the left one first.
"""

import re

INIT_PATTERN = re.compile(r"(?P<instruction>@%p\d+ mbarrier\.init\S+ \[[^\]]+\]), (?P<count>\d+);")
LOAD_PATTERN = re.compile(
    r"(?P<instruction>@%p\d+ cp\.async\.bulk\.tensor\.3d)\S+ \[(?P<tile>[^\]]+)\], "
    r"\[(?P<descriptor>%rd\d+), \{(?P<column>\S+), (?P<row>\S+), (?P<batch>\S+)\}\], \[(?P<barrier>[^\]]+)\];"
)
_EXPECT_PATTERN = re.compile(r"(mbarrier\.arrive\.expect_tx\S+ _, \[[^\]]+\]), (\d+);")
_BARRIER_PATTERN = re.compile(r"\bbar(rier)?\.sync\s[^;]*;")


def find_descriptors(ptx: str) -> list[str]:
    """Return the registers that hold the addresses of the left and the right tensor map."""
    return list(dict.fromkeys(load["descriptor"] for load in LOAD_PATTERN.finditer(ptx)))


def merge_right_loads(ptx: str, unused_bytes: int) -> str:
    """Remove all but the first load of the right tile, whose tensor map must then cover the whole tile.

    The original boxes exceed the tile by `unused_bytes`, which the `full` barriers no longer expect.
    """
    ptx, count = _EXPECT_PATTERN.subn(lambda expect: f"{expect[1]}, {int(expect[2]) - unused_bytes};", ptx)
    assert count, "the kernel has no mbarrier.arrive.expect_tx with a constant size"
    _, right = find_descriptors(ptx)
    first = next(load for load in LOAD_PATTERN.finditer(ptx) if load["descriptor"] == right)
    return LOAD_PATTERN.sub(
        lambda load: "" if load["descriptor"] == right and load.start() > first.start() else load[0], ptx
    )


def remove_initialization_barriers(ptx: str) -> str:
    """Remove the barriers that Triton puts between the initializations of mbarriers, which one thread performs."""
    first, *_, last = INIT_PATTERN.finditer(ptx)
    return ptx[: first.end()] + _BARRIER_PATTERN.sub("", ptx[first.end() : last.start()]) + ptx[last.start() :]
