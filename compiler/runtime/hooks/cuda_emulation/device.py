"""Emulates a CUDA device, for running a script that needs one on a machine without a GPU.

Torch itself must still see no device, because it would call the CUDA driver. So each query that torch also makes has
two answers, chosen by the caller's module.
"""

import concurrent.futures.thread
import contextlib
import functools
import inspect
import os
import pprint
import sys
import threading
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch._library import custom_ops
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from tritonkit.compiler.compat.targets import REGISTERS_PER_SM, RESERVED_SHARED_BYTES, Target
from tritonkit.compiler.runtime.hooks.cuda_emulation import allocations, generators, graphs, streams
from tritonkit.compiler.runtime.hooks.cuda_emulation.autograd_callbacks import list_callback_hooks
from tritonkit.compiler.runtime.hooks.cuda_emulation.classes import CLASS_REPLACEMENTS
from tritonkit.compiler.runtime.hooks.cuda_emulation.compilation import DeviceProperties, emulate_compilation
from tritonkit.compiler.runtime.hooks.cuda_emulation.operators import cuda_only_operators
from tritonkit.compiler.runtime.hooks.cuda_emulation.overrides import redispatch_operator, register_override
from tritonkit.compiler.runtime.hooks.cuda_emulation.subclasses import emulate_wrapper_subclasses
from tritonkit.compiler.runtime.hooks.cuda_emulation.tensors import (
    CUDA_DEVICE,
    CudaEmulationMode,
    add_cuda_tag,
    has_cuda_tag,
    is_cuda_device,
    is_in_device_call,
    is_user_frame,
)
from tritonkit.compiler.runtime.hooks.torch_dispatch import notify_record_stream
from tritonkit.compiler.runtime.patching import hook_function, replace_attribute, wrap_attribute
from tritonkit.compiler.runtime.reentrancy import disable_dynamo, reentrancy_guard
from tritonkit.compiler.runtime.virtual_driver import NOMINAL_CLOCKS, VirtualDriver

_NO_OP_NAMES = (
    "set_device empty_cache init ipc_collect reset_accumulated_memory_stats "
    "set_per_process_memory_fraction set_sync_debug_mode _sleep"
)
_SUBMODULES = (torch.cuda.graphs, torch.cuda.memory, torch.cuda.profiler, torch.cuda.random, torch.cuda.streams)
_ACCELERATOR_ALIASES = {
    "current_device_index": "current_device",
    "set_device_index": "set_device",
    "get_memory_info": "mem_get_info",
    **{
        name: name
        for name in "current_stream set_stream synchronize memory_stats memory_allocated max_memory_allocated "
        "memory_reserved max_memory_reserved reset_peak_memory_stats".split()
    },
}
"""For each function of `torch.accelerator`, its equivalent in `torch.cuda`."""


def _create_no_op() -> Callable[..., None]:
    """Return a new function, because importing Dynamo asserts that torch's functions are distinct objects."""
    return lambda *_, **__: None


class _DeviceContext(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self.idx = 0


class _DeviceIndexContext(_DeviceContext):
    """`torch.accelerator.device_index`. It is a class of its own, because Dynamo selects a model by the class."""


class _DeviceIndex(int):
    """The index 0 that Triton's driver returns. In a dictionary it is `key`, which differs between targets."""

    key: int

    def __new__(cls, key: int) -> "_DeviceIndex":
        index = super().__new__(cls)
        index.key = key
        return index

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, _DeviceIndex) else other in (0, self.key)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)


def _build_replacements(target: Target) -> dict[str, Any]:
    """Return the attributes of `torch.cuda` that all callers get."""
    major, minor = divmod(target.capability, 10)
    properties = DeviceProperties(
        name=f"{target.gpu_name} (tritonkit's CPU executor)",
        major=major,
        minor=minor,
        gcnArchName=target.name,
        total_memory=psutil.virtual_memory().total,
        L2_cache_size=40 << 20,
        multi_processor_count=target.sm_count,
        max_threads_per_multi_processor=target.threads_per_sm,
        regs_per_multiprocessor=REGISTERS_PER_SM,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=target.shared_bytes,
        shared_memory_per_multiprocessor=target.shared_bytes + RESERVED_SHARED_BYTES,
        warp_size=target.warp_size,
        max_threads_per_block=1024,
        clock_rate=NOMINAL_CLOCKS["sm_clock_rate"],
        memory_clock_rate=NOMINAL_CLOCKS["mem_clock_rate"],
        memory_bus_width=NOMINAL_CLOCKS["mem_bus_width"],
        uuid=uuid.UUID(int=0),
        **dict.fromkeys(("is_integrated", "is_multi_gpu_board", "pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
    )
    generator = generators.EmulatedGenerator().manual_seed(torch.initial_seed())

    def seed_generators(seed: int) -> None:
        generator.manual_seed(int(seed))
        torch.default_generator.manual_seed(int(seed))  # An operation that is given no generator draws from it.

    def get_rng_state(device: Any = None) -> torch.Tensor:
        """Return the seed and the offset, which a library's Philox kernels use, and then the state of torch's draws."""
        with reentrancy_guard:  # Inductor calls this under a fake mode.
            return torch.cat([generator.get_state(), torch.get_rng_state()])

    def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
        with reentrancy_guard:
            generator.set_state(new_state[: generators.STATE_BYTES])
            if len(new_state) > generators.STATE_BYTES:  # A state that was saved on a GPU has no more.
                torch.set_rng_state(new_state[generators.STATE_BYTES :].clone())

    return {
        **{name: _create_no_op() for name in _NO_OP_NAMES.split()},
        "synchronize": lambda device=None: streams.require_no_capture("synchronize"),
        "MemPool": allocations.EmulatedMemoryPool,
        "use_mem_pool": allocations.MemoryPoolContext,
        "get_per_process_memory_fraction": lambda device=None: 1.0,
        "memory_stats": allocations.get_memory_statistics,
        "reset_peak_memory_stats": allocations.reset_peak_statistics,
        "memory_summary": lambda *_, **__: pprint.pformat(dict(allocations.get_memory_statistics())),
        "get_arch_list": lambda: [target.name],
        "cudart": lambda: types.SimpleNamespace(cudaProfilerStart=int, cudaProfilerStop=int),
        "clock_rate": lambda device=None: properties.clock_rate // 1000,
        "get_sync_debug_mode": lambda: 0,
        "can_device_access_peer": lambda device, peer_device: False,
        "mem_get_info": lambda device=None: (psutil.virtual_memory().available, properties.total_memory),
        "default_generators": (generator,),
        "manual_seed": lambda seed: seed_generators(seed),
        "manual_seed_all": lambda seed: seed_generators(seed),
        "initial_seed": lambda: generator.initial_seed(),
        "get_rng_state": get_rng_state,
        "get_rng_state_all": lambda: [get_rng_state()],
        "set_rng_state": set_rng_state,
        "device": _DeviceContext,
        "_DeviceGuard": _DeviceContext,
        "_exchange_device": lambda device: 0,
        "_maybe_exchange_device": lambda device: 0,
        "current_device": lambda: 0,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_capability": lambda device=None: (major, minor),
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "Stream": streams.EmulatedStream,
        "ExternalStream": streams.ExternalStream,
        "Event": streams.EmulatedEvent,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "StreamContext": streams.StreamContext,
        "set_stream": streams.set_current_stream,
        "current_stream": streams.get_current_stream,
        "default_stream": lambda device=None: streams.DEFAULT_STREAM,
        "CUDAGraph": graphs.EmulatedGraph,
        "graph": graphs.capture_graph,
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": graphs.is_capturing,
        "make_graphed_callables": lambda callables, *_, **__: callables,
    }


def _is_device_visible() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _get_active_device(*_: VirtualDriver) -> torch.device:
    return CUDA_DEVICE if _is_device_visible() else torch.device("cpu")


def _call_cuda_function(name: str, /, *args: Any) -> Any:
    return getattr(torch.cuda, name)(*args)


def _list_user_replacements() -> list[tuple[Any, str, Callable[..., Any]]]:
    """Return the module, name and replacement of each function that only callers outside torch get."""
    is_visible = _is_device_visible()
    return [
        (torch.cuda, "is_available", lambda: is_visible),
        (torch.cuda, "device_count", lambda: int(is_visible)),
        (torch.accelerator, "is_available", lambda: is_visible),
        (torch.accelerator, "device_count", lambda: int(is_visible)),
        (torch.accelerator, "current_accelerator", lambda check_available=False: torch.device(CUDA_DEVICE.type)),
        (torch.cuda, "is_initialized", lambda: is_visible),
        *(
            (torch.accelerator, name, functools.partial(_call_cuda_function, cuda_name))
            for name, cuda_name in _ACCELERATOR_ALIASES.items()
        ),
    ]


def _select_by_caller(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_selected(*args: Any, **kwargs: Any) -> Any:
        is_user = torch.compiler.is_dynamo_compiling() or is_user_frame(sys._getframe(1))
        return (replacement if is_user else original)(*args, **kwargs)

    return call_selected


def _cast_inputs(original: Callable[..., Any], value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return original(value, "cpu" if device_type == "cuda" else device_type, dtype)


def _add_device_suffix(original: Callable[..., str], text: str, suffixes: list[str], *args: Any, **kwargs: Any) -> str:
    """Add the device to the `repr` of an emulated tensor."""
    return original(text, [f"device='{CUDA_DEVICE}'"] * is_in_device_call() + suffixes, *args, **kwargs)


def _import_tensor(original: Callable[..., Any], source: Any, /, **kwargs: Any) -> Any:
    return add_cuda_tag(original(source, **kwargs)) if has_cuda_tag(source) else original(source, **kwargs)


def _get_location_tag(original: Callable[..., str], storage: Any) -> str:
    return str(CUDA_DEVICE) if has_cuda_tag(storage) else original(storage)


def _restore_location(original: Callable[..., Any], storage: Any, location: str) -> Any:
    return add_cuda_tag(storage) if is_cuda_device(location) else original(storage, location)


def _set_default_tensor_type(original: Callable[..., None], tensor_type: Any, /) -> None:
    name = tensor_type if isinstance(tensor_type, str) else f"{tensor_type.__module__}.{tensor_type.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device(CUDA_DEVICE if ".cuda." in name else None)


def _create_process_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Use Gloo in place of NCCL, which needs a GPU. Emulated tensors are CPU tensors, which Gloo communicates."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    if "nccl" in str(bound.arguments.get("backend")).lower():
        bound.arguments |= {"backend": "gloo", "pg_options": None}
    bound.arguments["device_id"] = None
    return original(*bound.args, **bound.kwargs)


def _wrap_as_host_module(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Omit the device indices, which `DistributedDataParallel` rejects for CPU parameters."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.arguments |= {"device_ids": None, "output_device": None}
    original(*bound.args, **bound.kwargs)


@disable_dynamo
def _call_untraced(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Without a GPU, Dynamo takes a kernel for ordinary Python, and would trace Triton's runtime."""
    return original(*args, **kwargs)


def _bind_grid(original: Callable[..., Any], kernel: CompiledKernel, grid: Any) -> Callable[..., None]:
    """Make the `stream` argument of `compiled_kernel[grid](...)` the current stream, which is what a tool reads."""
    launch = original(kernel, grid)

    def launch_on_stream(*args: Any, stream: int | None = None) -> None:
        with streams.StreamContext(None if stream is None else streams.ExternalStream(stream)):
            launch(*args, stream=stream)

    return launch_on_stream


_OTHER_REPLACEMENTS: list[tuple[object, str, object]] = [
    (torch.accelerator, "device_index", _DeviceIndexContext),
    (torch.cuda.profiler, "check_error", _create_no_op()),
    (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
    (torch.Tensor, "record_stream", notify_record_stream),
    (VirtualDriver, "get_active_torch_device", _get_active_device),
    (VirtualDriver, "get_current_stream", lambda _, device=None: streams.get_current_stream().cuda_stream),
    (VirtualDriver, "get_device_interface", lambda _: torch.cuda),
]


@contextlib.contextmanager
def emulate_cuda(target: Target) -> Iterator[None]:
    """Emulate `target` as `cuda:0`, on this thread and on those that start inside the block."""
    mode = CudaEmulationMode()
    hooks: list[tuple[object, str, Callable[..., Any]]] = [
        *list_callback_hooks(mode),
        (torch.serialization, "location_tag", _get_location_tag),
        (torch.serialization, "default_restore_location", _restore_location),
        *(
            (torch.distributed, name, _create_process_group)
            for name in ("init_process_group", "new_group")
            if torch.distributed.is_available()
        ),
        (torch.nn.parallel.DistributedDataParallel, "__init__", _wrap_as_host_module),
        (torch.library.Library, "impl", functools.partial(register_override, mode)),
        (torch._ops.OpOverload, "redispatch", functools.partial(redispatch_operator, mode)),
        (torch, "set_default_tensor_type", _set_default_tensor_type),
        (CompiledKernel, "__getitem__", _bind_grid),
        (JITFunction, "run", _call_untraced),
        (threading.Thread, "_bootstrap_inner", mode.call_inside),
        (concurrent.futures.thread._WorkItem, "run", mode.call_inside),
        (torch, "get_device_module", lambda original, device=None: original(device or _get_active_device())),
        *((module, "from_dlpack", _import_tensor) for module in (torch, torch.utils.dlpack)),
        (torch._tensor_str, "_add_suffixes", _add_device_suffix),
        (VirtualDriver, "get_current_device", lambda original, driver: _DeviceIndex(original(driver))),
        *((module, "_cast", _cast_inputs) for module in (torch.amp.autocast_mode, torch.library, custom_ops)),
    ]
    with contextlib.ExitStack() as stack:
        for name, replacement in _build_replacements(target).items():
            for module in (torch.cuda, *(each for each in _SUBMODULES if name in vars(each))):
                stack.enter_context(replace_attribute(module, name, replacement))
        for owner, name, replacement in (*CLASS_REPLACEMENTS, *_OTHER_REPLACEMENTS):
            stack.enter_context(replace_attribute(owner, name, replacement))
        for module, name, function in _list_user_replacements():
            stack.enter_context(wrap_attribute(module, name, functools.partial(_select_by_caller, function)))
        for owner, name, hook in hooks:
            stack.enter_context(hook_function(owner, name, hook))
        stack.enter_context(emulate_compilation(mode))
        stack.enter_context(cuda_only_operators)
        stack.enter_context(emulate_wrapper_subclasses(mode))
        stack.enter_context(mode)
        yield
