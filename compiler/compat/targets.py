"""The architectures that kernels can be compiled for without a GPU. An SM is a streaming multiprocessor."""

from dataclasses import dataclass

from tritonkit.compiler.errors import UnsupportedSetup

WARP_SIZE = 32
REGISTERS_PER_SM = 65536
REGISTER_GRANULARITY = 8
RESERVED_SHARED_BYTES = 1024  # Shared memory that NVIDIA's driver reserves for each program.


@dataclass(frozen=True)
class Target:
    """An architecture, with the resources of its best-known GPU."""

    name: str
    gpu_name: str
    sm_count: int
    threads_per_sm: int
    shared_bytes: int
    warp_size: int = WARP_SIZE

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("gfx").removeprefix("sm_"))


TARGETS = {
    target.name: target
    for target in [
        Target("sm_80", "A100", 108, 2048, 166912),
        Target("sm_86", "A10", 72, 1536, 101376),
        Target("sm_89", "L40S", 142, 1536, 101376),
        Target("sm_90", "H100", 132, 2048, 232448),
        Target("sm_100", "B200", 148, 2048, 232448),
        Target("sm_120", "RTX 5090", 170, 1536, 101376),
        Target("gfx942", "MI300X", 304, 2048, 65536, 64),
        Target("gfx950", "MI355X", 256, 2048, 163840, 64),
        Target("gfx1250", "MI450", 256, 2048, 327680),
    ]
}
DEFAULT_TARGET = "sm_90"


def get_target_by_name(name: str) -> Target:
    if name not in TARGETS:
        raise UnsupportedSetup(f"target {name!r} is not supported: choose one of {', '.join(TARGETS)}")
    return TARGETS[name]


def compute_programs_per_sm(
    registers_per_thread: int, thread_count: int, shared_bytes: int, threads_per_sm: int, shared_bytes_per_sm: int
) -> int:
    """Return how many programs can be resident on one NVIDIA SM. The result is at least 1."""
    allocated_registers = -(-registers_per_thread // REGISTER_GRANULARITY) * REGISTER_GRANULARITY
    limits = (
        REGISTERS_PER_SM // (allocated_registers * thread_count),
        threads_per_sm // thread_count,
        shared_bytes_per_sm // (shared_bytes + RESERVED_SHARED_BYTES),
    )
    return max(min(limits), 1)
