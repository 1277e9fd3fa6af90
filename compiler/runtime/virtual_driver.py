"""A Triton driver for a virtual GPU: kernels are compiled for its target, and a tool executes them on the CPU."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import ty_to_cpp
from triton.runtime import driver

from tritonkit.compiler.compat.targets import REGISTERS_PER_SM, Target
from tritonkit.compiler.errors import UnsupportedSetup
from tritonkit.compiler.runtime.patching import replace_attribute

NOMINAL_CLOCKS = {"sm_clock_rate": 1_980_000, "mem_clock_rate": 2_619_000, "mem_bus_width": 5120}  # kHz and bits.
_MAX_THREADS = 1024
_NOMINAL_REGISTERS = 64  # Only a real driver knows the count. Scripts divide by it to size persistent grids.


class HostEvent:
    """An emulated CUDA event. Work on the CPU is synchronous, so recording an event reads the host clock."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return (end._seconds - self._seconds) * 1e3


def _reject_launch(*_: Any) -> None:
    raise UnsupportedSetup("this kernel was compiled for the CPU executor: launch it inside `tritonkit.check()`")


class VirtualDriver(DriverBase):
    """The driver of a virtual GPU. It also serves as its own `utils` object and device interface."""

    Event = HostEvent

    def __init__(self, target: Target) -> None:
        self._target = target
        self.utils = self

    @classmethod
    def is_active(cls) -> bool:
        return False

    def get_current_device(self) -> int:
        """Return a negative index. Triton caches loaded kernels by device, so real launches never get these."""
        return -self._target.capability

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        target = self._target
        return GPUTarget(*(("hip", target.name) if target.is_amd else ("cuda", target.capability)), target.warp_size)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(self._target.capability, 10)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        return {
            "max_shared_mem": self._target.shared_bytes,
            "max_num_regs": REGISTERS_PER_SM,
            "multiprocessor_count": self._target.sm_count,
            "warpSize": self._target.warp_size,
            **NOMINAL_CLOCKS,
        }

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return _reject_launch

    def load_binary(self, *_: Any) -> tuple[None, int, int, int, int]:
        """Return None as the module handle, so that Triton never asks a real driver to unload it."""
        return None, 0, _NOMINAL_REGISTERS, 0, _MAX_THREADS

    def unload_module(self, module: Any) -> None:
        pass

    def map_python_to_cpp_type(self, ty: str) -> str:
        return str(ty_to_cpp(ty))

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_device_interface(self) -> "VirtualDriver":
        return self

    def synchronize(self) -> None:
        pass

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, cache: None) -> None:
        pass


@contextlib.contextmanager
def use_virtual_driver(target: Target) -> Iterator[None]:
    """Activate a virtual driver for `target`.

    Driver changes are ignored inside the block, because Inductor activates the real driver before each compilation.
    """
    with (
        replace_attribute(driver, "_active", VirtualDriver(target)),
        replace_attribute(driver, "set_active", lambda _: None),
        replace_attribute(driver, "reset_active", lambda: None),
    ):
        yield
