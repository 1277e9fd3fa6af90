"""At exit each warp copies its own records out of shared memory. In the baseline one thread copies them all."""

import collections

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
import triton.profiler.language as pl

from tritonkit.compiler.executor.machine import Machine, Program
from tritonkit.compiler.executor.registry import CallKind, implements, register_functions
from tritonkit.compiler.executor.translation import translate_module
from tritonkit.compiler.proton.device.buffer_layout import RECORD_COUNT_WORD, WORD_BYTES, TraceParameters
from tritonkit.tests.compiler.proton.offline import prepare_launch
from tritonkit.tests.patches.golden import assert_golden, format_golden_ir
from tritonkit.tests.support.capturing import capture_launch

WARP_COUNT, ITERATION_COUNT, BUFFER_ADDRESS = 4, 64, 1 << 40


@triton.jit
def run_empty_scopes(iteration_count):
    for _ in range(iteration_count):
        with pl.scope("step"):
            tl.debug_barrier()


def build_instrumented_launch(parallel):
    launch = capture_launch(lambda: run_empty_scopes[(1,)](ITERATION_COUNT, num_warps=WARP_COUNT))
    prepared_kernel, shape = prepare_launch(launch, parallel_finalize=parallel)
    assert shape.format.in_shared
    return launch, prepared_kernel.build_instrumented_module(shape.format), shape


@pytest.mark.parametrize("parallel", [True, False], ids=["on", "off"])
def test_golden_ir(request, parallel):
    launch, module, _ = build_instrumented_launch(parallel)
    text = format_golden_ir(module, launch.kernel.compiled.metadata.target)
    assert_golden(request, f"proton_finalize_{'on' if parallel else 'off'}", text)


# The executor runs a program as a whole. With these ops, a `Program` models the thread with the same index.
register_functions({"llvm.inttoptr": int, "llvm.ptrtoint": np.int32, "llvm.mlir.addressof": int})
register_functions({"builtin.unrealized_conversion_cast": lambda x: x})
implements("llvm.extractvalue", call_kind=CallKind.PROGRAM)(lambda _: lambda thread, x: x[thread.index])
implements("llvm.load", call_kind=CallKind.PROGRAM)(lambda _: lambda thread, pointer: thread.machine.memory[pointer][0])


@implements("llvm.store", call_kind=CallKind.PROGRAM)
def _prepare_store(_):
    return lambda thread, word, pointer: thread.machine.memory.update({pointer: (word, thread.index)})


@implements("llvm.call_intrinsic", call_kind=CallKind.PROGRAM)
def _prepare_special_register_read(op):
    dtype = np.int32 if op.result.type.bits == 32 else np.int64
    return lambda thread: dtype(thread.index if op.get_string("intrin").endswith("tid.x") else 1)


def run_and_record_stores(parallel):
    """Return a map from word index to (value, storing thread) for the trace buffer, and the buffer's shape.

    Thread 0 runs last, which is the order that the barrier enforces.
    """
    _, module, shape = build_instrumented_launch(parallel)
    machine, kernel = Machine((1, 1, 1), {}), translate_module(module)
    address, *other_parameters = TraceParameters(BUFFER_ADDRESS, shape.capacity, WARP_COUNT, 0, 1, 0)
    arguments = [np.int32(ITERATION_COUNT), np.int64(address), *map(np.int32, other_parameters)]
    for thread in reversed(range(32 * WARP_COUNT)):
        list(kernel(Program(machine, thread, (0, 0, 0)), *arguments))
    return {
        (pointer - BUFFER_ADDRESS) // WORD_BYTES - shape.row_words: entry
        for pointer, entry in machine.memory.items()
        if pointer >= BUFFER_ADDRESS
    }, shape


def test_threshold():
    (parallel, shape), (serial, _) = run_and_record_stores(True), run_and_record_stores(False)
    rows = [torch.tensor([words[n][0] for n in range(WARP_COUNT * shape.row_words)]) for words in (parallel, serial)]
    assert torch.equal(*rows)
    assert rows[0].view(WARP_COUNT, -1)[:, RECORD_COUNT_WORD].tolist() == [2 * ITERATION_COUNT] * WARP_COUNT
    max_stores_per_thread = [
        max(collections.Counter(thread for _, thread in words.values()).values()) for words in (parallel, serial)
    ]
    assert max_stores_per_thread == [1 + 2 * ITERATION_COUNT // 32, WARP_COUNT * shape.row_words]
    assert max_stores_per_thread[1] >= 100 * max_stores_per_thread[0]


def test_adjacent_lanes_store_adjacent_words():
    words, shape = run_and_record_stores(True)
    first_record_word = shape.format.summary_words
    assert [words[first_record_word + n][1] for n in range(64)] == [n % 32 for n in range(64)]
