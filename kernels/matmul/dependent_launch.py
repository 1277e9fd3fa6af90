"""Programmatic dependent launch (PDL): a kernel's prologue overlaps the end of the previous kernel on the stream."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@gluon.jit
def wait_for_previous_kernel(launch_dependents: gl.tensor) -> None:
    """Wait for the previous kernel. Every thread must call this before it accesses global memory.

    `launch_dependents` lets the next kernel start. It should be False if that kernel has many small programs, because
    they would all be scheduled on the few idle SMs.
    """
    gdc_wait()
    if launch_dependents:
        gdc_launch_dependents()
