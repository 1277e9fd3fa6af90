"""Selects and compiles variants in a worker process.

A thread would not do: while it held the GIL, each launch and torch operation would wait for the switch interval.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import types
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from triton.compiler.compiler import CompiledKernel

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.codegen import FunctionPickler
from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch
from tritonkit.compiler.compat.targets import DEFAULT_TARGET, TARGETS
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.optimizer.options import Options
from tritonkit.compiler.optimizer.selection import Selection, select_variant
from tritonkit.compiler.runtime.native_launcher import NO_HOOKS
from tritonkit.compiler.runtime.variants import get_max_shared_bytes
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver

_MAX_RETAINED_KERNELS = 256
_DESCRIPTOR_FIELDS = ("base", "shape", "strides", "padding", "round_f32_to_tf32")
_WORKER_SCRIPT = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve_requests(int(sys.argv[1]))"


@dataclasses.dataclass(frozen=True)
class _MemoryRange:
    """Stands for a tensor or its storage in the guards, without keeping its memory allocated."""

    address: int
    size: int = 0
    storage: Any = None

    def data_ptr(self) -> int:
        return self.address

    def nbytes(self) -> int:
        return self.size

    def untyped_storage(self) -> Any:
        return self.storage  # The alias guard treats None as it treats a raw address.


def _describe_argument(declared_type: Any, value: Any) -> Any:
    """Return a picklable value on which the guards give the same result as on the argument `value`."""
    if isinstance(declared_type, tuple):
        return tuple(map(_describe_argument, declared_type, value))
    if declared_type == "constexpr":
        return None
    if declared_type.startswith("tensordesc"):
        fields = {name: getattr(value, name) for name in _DESCRIPTOR_FIELDS if hasattr(value, name)}
        return types.SimpleNamespace(**fields | {"base": _describe_argument("*", get_base_tensor(value))})
    if not declared_type.startswith("*"):
        return int(value) if declared_type[0] in "iu" else float(value)
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        return _MemoryRange(value.data_ptr(), storage=_MemoryRange(storage.data_ptr(), storage.nbytes()))
    return _MemoryRange(value.data_ptr()) if hasattr(value, "data_ptr") else value


def _remove_tuple_names(declared_type: Any) -> Any:
    """Return `declared_type` with plain tuples, because the worker cannot import a script's named tuple classes."""
    return tuple(map(_remove_tuple_names, declared_type)) if isinstance(declared_type, tuple) else declared_type


class _KernelFiles(NamedTuple):
    binary_hash: str
    files: tuple[tuple[str, str], ...]
    signature: tuple[tuple[Any, Any], ...]
    language: Any


class _Request(NamedTuple):
    kernel: _KernelFiles
    grid: Grid
    args: tuple[Any, ...]
    options: Options
    shared_bytes: int
    environment: dict[str, str]


@functools.lru_cache(_MAX_RETAINED_KERNELS)
def _read_kernel(kernel: _KernelFiles) -> Kernel:
    source = types.SimpleNamespace(signature=dict(kernel.signature), language=kernel.language)
    return Kernel(CompiledKernel(source, dict(kernel.files), kernel.binary_hash))


def _handle_request(request: _Request) -> Selection | str:
    os.environ.clear()
    os.environ.update(request.environment)
    # The driver supplies only the limit of shared memory. The target is that in the kernel's metadata.
    with use_virtual_driver(dataclasses.replace(TARGETS[DEFAULT_TARGET], shared_bytes=request.shared_bytes)):
        launch = Launch(_read_kernel(request.kernel), request.grid, 0, NO_HOOKS, request.args)
        return select_variant(launch, request.options)


def _terminate_on_hangup(connection: socket.socket) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def serve_requests(descriptor: int) -> None:
    """Answer the requests on the socket `descriptor`. This is the worker's entry point.

    The worker exits when its parent does, however that ends. An `atexit` handler would stop it too early: other
    handlers may still launch kernels, and `tritonkit optimize` waits for results after running them.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Unwinding ends the compilers and removes their files.
    connection = socket.socket(fileno=descriptor)
    threading.Thread(target=_terminate_on_hangup, args=[connection], daemon=True).start()
    with connection.makefile("rwb") as stream, contextlib.suppress(EOFError, ConnectionError):
        while request := pickle.load(stream):
            try:
                reply = _handle_request(request)
            except Exception as error:
                reply = describe_error(error)
            FunctionPickler(stream).dump(reply)
            stream.flush()


class _Worker:
    """The worker process, and the thread that waits for it. After a crash, the next request starts a new process."""

    def __init__(self) -> None:
        self.requests = queue.SimpleQueue[tuple[bytes, Future[Selection | str]]]()
        threading.Thread(target=self._forward_requests, name="tritonkit optimizer", daemon=True).start()

    def _forward_requests(self) -> None:
        while True:
            request, future = self.requests.get()
            try:
                with _start_process() as connection, connection.makefile("rb") as replies:
                    while True:
                        connection.sendall(request, socket.MSG_NOSIGNAL)  # The program may not ignore SIGPIPE.
                        future.set_result(pickle.load(replies))
                        request, future = self.requests.get()
            except Exception as error:
                future.set_result(f"the optimizer's process failed: {type(error).__name__}: {error}")


@contextlib.contextmanager
def _start_process() -> Iterator[socket.socket]:
    """Yield a connection to a new worker. It does not use standard output, to which an imported module may print."""
    connection, child_connection = socket.socketpair()
    with connection:
        connection.setblocking(True)  # The program may have set a default timeout.
        child_connection.setblocking(True)
        with child_connection:
            descriptor, null = child_connection.fileno(), subprocess.DEVNULL
            command = [sys.executable, "-c", _WORKER_SCRIPT, str(descriptor), *map(str, sys.path)]
            process = subprocess.Popen(
                command, stdin=null, stdout=null, stderr=null, pass_fds=[descriptor], start_new_session=True
            )
        try:
            yield connection
        finally:
            process.kill()
            process.wait()


_get_worker = functools.cache(_Worker)
os.register_at_fork(after_in_child=_get_worker.cache_clear)


def request_selection(launch: Launch, options: Options) -> Future[Selection | str]:
    """Start `select_variant(launch, options)` in the worker. The request references no tensor."""
    compiled, future = launch.kernel.compiled, Future[Selection | str]()
    signature = {name: _remove_tuple_names(each) for name, each in compiled.src.signature.items()}
    files = tuple(compiled.metadata_group.items())
    kernel = _KernelFiles(compiled.hash, files, tuple(signature.items()), compiled.src.language)
    args = _describe_argument(tuple(signature.values()), launch.args)
    request = _Request(kernel, launch.grid, args, options, get_max_shared_bytes(), dict(os.environ))
    _get_worker().requests.put((pickle.dumps(request), future))
    return future
