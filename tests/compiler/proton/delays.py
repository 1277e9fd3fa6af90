"""A kernel whose scopes take a known number of cycles."""

import triton
import triton.language as tl
import triton.profiler.language as pl


@triton.jit
def spin(cycles):
    tl.inline_asm_elementwise(
        "{ .reg .b64 t, end; .reg .pred p; mov.u64 end, %clock64; add.u64 end, end, $1;"
        "SPIN: mov.u64 t, %clock64; setp.lt.u64 p, t, end; @p bra SPIN; mov.u32 $0, 0; }",
        "=r,l",
        [cycles.to(tl.int64)],
        tl.int32,
        False,
        1,
    )


@triton.jit(do_not_specialize=["iteration_count", "cycles"])
def delays(out, iteration_count, cycles, early_exit_program):
    pl.enter_scope("outer")
    if tl.program_id(0) == early_exit_program:
        return
    for _ in range(iteration_count):
        with pl.scope("short"):
            spin(cycles)
        with pl.scope("long"):
            spin(cycles.to(tl.int64) * 3)
    pl.enter_scope("empty")
    pl.exit_scope("empty")
    tl.store(out + tl.program_id(0), 1)
    pl.exit_scope("outer")
