"""The options of `tritonkit.profile`."""

from dataclasses import dataclass

from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.compiler.proton.device.buffer_layout import ALL_WARPS_MASK

BUFFER_KINDS = ("auto", "shared", "global")


@dataclass(frozen=True)
class Options:
    automatic_scopes: bool = False
    """Insert automatic scopes even in a kernel that has user-defined scopes."""

    buffer: str = "auto"
    """Where records are buffered while the kernel runs. Shared memory is used only if occupancy does not drop."""

    every_program: int | None = None
    """The sampling period. None profiles every program, unless loops produce more records than a timeline can show."""

    warps: tuple[int, ...] | None = None

    parallel_finalize: bool = True
    """At exit each warp writes its own row. Otherwise one thread copies all rows out of shared memory."""

    def __post_init__(self) -> None:
        if self.buffer not in BUFFER_KINDS:
            raise UnsupportedSetup(f"invalid buffer={self.buffer!r}: choose one of {', '.join(BUFFER_KINDS)}")
        if self.every_program is not None and not (
            isinstance(self.every_program, int) and 0 < self.every_program < 1 << 31
        ):
            raise UnsupportedSetup(f"invalid every_program={self.every_program!r}: give an integer from 1 to 2**31 - 1")
        if self.warps is not None and not (self.warps and all(warp in range(32) for warp in self.warps)):
            raise UnsupportedSetup(f"invalid warps={list(self.warps)}: give one or more warp indices from 0 to 31")
        if self.buffer == "global" and not self.parallel_finalize:
            raise UnsupportedSetup(
                "parallel_finalize=False needs a shared buffer, but buffer='global': remove one of the two options"
            )

    @property
    def warp_mask(self) -> int:
        return ALL_WARPS_MASK if self.warps is None else sum({1 << warp for warp in self.warps})
