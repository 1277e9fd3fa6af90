"""CUDA autocast for emulated tensors.

Torch's own kernels for `AutocastCUDA` cast only real CUDA tensors, and CPU autocast has other lists of operators. So
the operators in CUDA's lists get kernels for an otherwise unused dispatch key, which is enabled during a device call.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonkit.compiler.runtime.virtual_tables import read_torch_header

_EMULATION_KEY = DispatchKey.AutocastPrivateUse1  # Its priority is above that of `AutocastCUDA`.
_AUTOCAST_KEYS = DispatchKeySet(_EMULATION_KEY) | DispatchKeySet(DispatchKey.AutocastCUDA)


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64


def _call_with_casts(dtype: torch.dtype, operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
    return operator(*args, **kwargs)


def _call_in_lower_precision(operator: Any, args: Any, kwargs: Any) -> Any:
    return _call_with_casts(torch.get_autocast_dtype("cuda"), operator, args, kwargs)


def _call_in_widest_dtype(operator: Any, args: Any, kwargs: Any) -> Any:
    has_float32 = any(_is_eligible(leaf) and leaf.dtype is torch.float32 for leaf in tree_leaves((args, kwargs)))
    return _call_with_casts(torch.float32 if has_float32 else torch.get_autocast_dtype("cuda"), operator, args, kwargs)


def _call_with_float32_result(operator: Any, args: Any, kwargs: Any) -> Any:
    """Set the operator's `dtype` parameter to float32, unless the caller has set it."""
    has_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return operator(*args, **(kwargs if has_dtype or not _is_eligible(args[0]) else kwargs | {"dtype": torch.float32}))


_POLICIES_BY_MACRO: dict[str, Callable[..., Any]] = {
    "AT_FORALL_LOWER_PRECISION_FP": _call_in_lower_precision,
    "AT_FORALL_FP32": functools.partial(_call_with_casts, torch.float32),
    "AT_FORALL_FP32_SET_OPT_DTYPE": _call_with_float32_result,
    "AT_FORALL_PROMOTE": _call_in_widest_dtype,
}


def _run_policy(policy: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_enabled = torch.is_autocast_enabled("cuda")  # A Python kernel may have disabled it since the call began.
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS), torch._C.DisableTorchFunction():
        return policy(operator, args, kwargs) if is_enabled else operator(*args, **kwargs)


@functools.cache
def _register_kernels() -> list[torch.library.Library]:
    """Register a kernel for each operator that torch's header lists. The result keeps the registrations alive."""
    fallbacks, kernels = (torch.library.Library(namespace, "IMPL", _EMULATION_KEY.name) for namespace in ("_", "aten"))
    fallbacks.fallback(torch.library.fallthrough_kernel, _EMULATION_KEY.name)
    header = read_torch_header("ATen/autocast_mode.h").replace("\\\n", "")
    for macro, policy in _POLICIES_BY_MACRO.items():
        (definition,) = re.findall(rf"#define {macro}\(_\)(.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, *(\w+))?\)", definition):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernels.impl(operator, functools.partial(_run_policy, policy, operator))
    return [fallbacks, kernels]


@contextlib.contextmanager
def apply_cuda_autocast() -> Iterator[None]:
    """Cast the operands of the CPU operators inside the block as CUDA autocast would."""
    _register_kernels()
    with (
        torch._C._IncludeDispatchKeyGuard(_EMULATION_KEY),
        torch._C._IncludeDispatchKeyGuard(DispatchKey.AutocastCUDA),  # For a custom operator's `register_autocast`.
        torch._C._SetExcludeDispatchKeyGuard(_EMULATION_KEY, False),
    ):
        yield
