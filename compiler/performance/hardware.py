"""The throughput of the GPU that represents each target."""

from dataclasses import dataclass

from tritonkit.compiler.compat.targets import Target

SECTOR_BYTES = 32
"""The unit in which the caches transfer global memory."""
CACHE_LINE_BYTES = 128
MAX_VECTOR_BYTES = 16
"""The widest access of one thread."""

# The fractions of the nominal rates that a copy and a large matmul achieve.
_BANDWIDTH_EFFICIENCY, _TENSOR_EFFICIENCY = 0.9, 0.7
# GHz, TB/s, dense fp16 TFLOP/s, fp32 and fp64 lanes per SM, and MiB of last-level cache.
_NOMINAL_RATES = {
    "sm_80": (1.41, 2.04, 312, 64, 32, 40),
    "sm_86": (1.7, 0.6, 125, 128, 2, 6),
    "sm_89": (2.52, 0.864, 362, 128, 2, 96),
    "sm_90": (1.755, 3.35, 989, 128, 64, 50),
    "sm_100": (1.9, 8.0, 2250, 128, 64, 126),
    "sm_120": (2.41, 1.79, 210, 128, 2, 96),
    "gfx942": (2.1, 5.3, 1307, 128, 64, 256),
    "gfx950": (2.4, 8.0, 2500, 128, 64, 256),
    "gfx1250": (2.4, 19.6, 5000, 128, 4, 192),
}
_BANK_COUNTS = {"gfx950": 64, "gfx1250": 64}


@dataclass(frozen=True)
class Hardware:
    target: Target
    cycles_per_second: float
    memory_bandwidth: float  # Achievable bytes per second.
    tensor_throughput: float  # Achievable fp16 FLOPs per second.
    float32_lanes: int
    float64_lanes: int
    cache_bytes: int
    is_measured: bool = False  # Whether `memory_bandwidth` and `tensor_throughput` were measured on this GPU.

    @property
    def vector_throughput(self) -> float:
        """The fp32 FLOPs per second without tensor cores. A fused multiply-add counts as two."""
        return 2 * self.float32_lanes * self.target.sm_count * self.cycles_per_second


def get_bank_count(target: Target) -> int:
    """Return the number of 4-byte banks of shared memory."""
    return _BANK_COUNTS.get(target.name, 32)


def get_nominal_hardware(target: Target) -> Hardware:
    """Return the rates of the best-known GPU of `target`. An unlisted architecture gets those of sm_90."""
    rates = _NOMINAL_RATES.get(target.name, _NOMINAL_RATES["sm_90"])
    gigahertz, terabytes, teraflops, float32_lanes, float64_lanes, cache_mebibytes = rates
    return Hardware(
        target,
        gigahertz * 1e9,
        terabytes * 1e12 * _BANDWIDTH_EFFICIENCY,
        teraflops * 1e12 * _TENSOR_EFFICIENCY,
        float32_lanes,
        float64_lanes,
        cache_mebibytes << 20,
    )
