"""Torch's GPU trace, which a check enables for the rest of the process."""

import subprocess
import sys

import pytest
import torch

import tritonkit

_SCRIPT = """
import ctypes
from torch.cuda import _gpu_trace
from tritonkit.compiler.runtime import virtual_tables
from tritonkit.compiler.runtime.hooks import streams

streams._enable_gpu_trace()
_gpu_trace.register_callback_for_memory_deallocation(lambda _: print("deallocation"))
_gpu_trace.register_callback_for_stream_creation(lambda _: print("stream"))
read_word = lambda address: ctypes.c_size_t.from_address(address).value
library = virtual_tables.load_torch_library("libc10.so")
hooks = read_word(ctypes.c_size_t.in_dll(library, streams._GPU_TRACE_SYMBOL).value)
methods = virtual_tables.list_virtual_methods("c10/core/impl/PyInterpreter.h")
for name in "trace_gpu_memory_deallocation", "trace_gpu_stream_creation":
    method = read_word(read_word(hooks) + 8 * methods.index(name))
    ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_int8, ctypes.c_size_t)(method)(hooks, 1, 0)
"""


def test_only_the_muted_methods_stop_calling_python():
    assert subprocess.check_output([sys.executable, "-c", _SCRIPT], text=True).split() == ["stream"]


@pytest.mark.gpu
def test_an_exception_survives_the_deallocation_of_a_tensor_and_an_event():
    with tritonkit.check(quiet=True), pytest.raises(ZeroDivisionError):
        print(torch.ones(8, device="cuda"), torch.cuda.current_stream().record_event(), 1 / 0)
