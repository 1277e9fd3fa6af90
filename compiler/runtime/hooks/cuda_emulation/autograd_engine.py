"""Lets torch's autograd engine trace a backward pass over fake CUDA tensors on a machine without a GPU.

Before it runs a graph with CUDA nodes, the engine calls the C++ method `CUDAHooks::hasPrimaryContext`, which throws
without a driver. Torch has no Python hook for it, so the hooks object temporarily gets a copy of its virtual table in
which that method returns true. Every other device call goes to the no-op device guard that `FakeTensorMode` installs.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from tritonkit.compiler.runtime.patching import SharedContext
from tritonkit.compiler.runtime.virtual_tables import copy_virtual_table, list_virtual_methods, load_torch_library

_GET_HOOKS_SYMBOL = "_ZN2at6detail12getCUDAHooksEv"

_return_true = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)


@functools.cache
def _build_table() -> tuple[ctypes.c_void_p, int]:
    """Return the hooks object's table pointer, and the address of the edited copy of its table."""
    get_hooks = load_torch_library("libtorch_cpu.so")[_GET_HOOKS_SYMBOL]
    get_hooks.restype = ctypes.c_void_p
    methods = list_virtual_methods("ATen/detail/AcceleratorHooksInterface.h", "ATen/detail/CUDAHooksInterface.h")
    hooks = get_hooks()
    return ctypes.c_void_p.from_address(hooks), copy_virtual_table(hooks, methods, {"hasPrimaryContext": _return_true})


@SharedContext
@contextlib.contextmanager
def emulate_primary_context() -> Iterator[None]:
    table_pointer, table = _build_table()
    original, table_pointer.value = table_pointer.value, table
    try:
        yield
    finally:
        table_pointer.value = original
