"""Direct calls of the CUDA driver API. The structure layouts and constants are those of `cuda.h`."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

_CLUSTER_SHAPE, _CLUSTER_POLICY, _PROGRAMMATIC_SERIALIZATION = 4, 5, 6  # CUlaunchAttributeID
_POLICY_SPREAD = 1
_ERROR_INVALID_CONTEXT = 201
_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def load_driver_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def ensure_cuda_context() -> None:
    """Bind a CUDA context to this thread. A new thread has none until it calls the CUDA runtime."""
    torch.cuda.is_current_stream_capturing()


def _raise_error(action: str, status: int) -> NoReturn:
    load_driver_library().cuGetErrorString(status, ctypes.byref(message := ctypes.c_char_p()))
    raise RuntimeError(f"CUDA could not {action}: {(message.value or b'').decode()} ({status})")


@functools.cache
def _get_fill_function(word_bits: int) -> Any:
    function = getattr(load_driver_library(), f"cuMemsetD{word_bits}Async")
    function.argtypes = ctypes.c_uint64, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p
    return function


def fill_words(
    address: int, value: int, word_count: int, device: int, stream: int | None = None, word_bits: int = 32
) -> None:
    """Enqueue a fill of `word_count` words at `address` with `value`, by default on the current stream."""
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            fill_words(address, value, word_count, device, stream, word_bits)
        return
    handle = torch._C._cuda_getCurrentRawStream(device) if stream is None else stream
    fill = _get_fill_function(word_bits)
    if (status := word_count and fill(address, value, word_count, handle)) == _ERROR_INVALID_CONTEXT:
        ensure_cuda_context()
        status = fill(address, value, word_count, handle)
    if status:
        _raise_error("fill a tensor", status)


def create_stream() -> int:
    """Return a new stream in the current context. Torch's streams come from a pool that the script also uses."""
    if status := load_driver_library().cuStreamCreate(ctypes.byref(handle := ctypes.c_void_p()), _STREAM_NON_BLOCKING):
        _raise_error("create a stream", status)
    return handle.value or 0


@contextlib.contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Allow this thread to allocate and to wait for other streams while a graph is being captured."""
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    load_driver_library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        load_driver_library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class DriverLauncher:
    """A `cuLaunchKernelEx` call whose configuration is built once.

    `parameters` holds the host address of each parameter's value, which the driver reads at each launch.
    `is_dependent_launch` enables programmatic dependent launch, so that the kernel may overlap the preceding one.
    """

    def __init__(
        self,
        function: int,
        parameters: Sequence[int],
        *,
        program_count: int,
        thread_count: int,
        shared_bytes: int,
        cluster_size: int,
        is_dependent_launch: bool,
    ) -> None:
        entries: list[Any] = [(_PROGRAMMATIC_SERIALIZATION, (1,))] if is_dependent_launch else []
        if cluster_size > 1:
            entries += [(_CLUSTER_SHAPE, (cluster_size, 1, 1)), (_CLUSTER_POLICY, (_POLICY_SPREAD,))]
        attributes = (_LaunchAttribute * len(entries))(*entries)
        self.parameters = (ctypes.c_void_p * len(parameters))(*parameters)
        self._config = _LaunchConfig(
            (program_count, 1, 1), (thread_count, 1, 1), shared_bytes, None, attributes, len(entries)
        )
        arguments = ctypes.byref(self._config), ctypes.c_void_p(function), self.parameters, None
        self._launch_kernel = functools.partial(load_driver_library().cuLaunchKernelEx, *arguments)

    def launch(self, stream: int) -> None:
        self._config.stream = stream
        if (status := self._launch_kernel()) == _ERROR_INVALID_CONTEXT:
            ensure_cuda_context()
            status = self._launch_kernel()
        if status:
            _raise_error("launch the kernel", status)
