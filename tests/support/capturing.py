"""Captures a launch without running it, on a virtual GPU with enough shared memory for any kernel."""

import dataclasses

from triton.compiler.compiler import max_shared_mem

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver

MAX_SHARED_BYTES = 1 << 20


def capture_launch(launch, target="sm_90"):
    launches = []
    max_shared_mem.cache_clear()
    with (
        use_virtual_driver(dataclasses.replace(TARGETS[target], shared_bytes=MAX_SHARED_BYTES)),
        intercept_launches(launches.append),
    ):
        launch()
    max_shared_mem.cache_clear()  # Triton keys it by the device, which the real target shares.
    return launches[0]
