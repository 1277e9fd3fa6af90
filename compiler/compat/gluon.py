"""Version-independent aliases of Gluon types, and of operations that were renamed after Triton 3.6."""

from typing import TypeAlias

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

# Triton evaluates the annotations of a kernel, and cannot evaluate an alias made by a `type` statement.
Buffer: TypeAlias = gl.shared_memory_descriptor  # noqa: UP040
Descriptor: TypeAlias = tma.tensor_descriptor  # noqa: UP040

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
