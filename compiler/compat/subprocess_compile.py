"""Compilation of TTGIR in a subprocess first, because LLVM aborts on some valid input."""

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.runtime.cache import triton_key

from tritonkit.compiler.compat.caching import DiskCacheEntry
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.mlir import write_temporary_ttgir
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.ir.printer import to_text

_TIMEOUT_SECONDS = 300
_CHILD_SCRIPT = """
import sys
sys.path[:] = sys.argv[2:]
import pickle, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import triton
triton.compile(*pickle.loads(bytes.fromhex(sys.argv[1])))
"""


def compile_in_subprocesses(kernel: Kernel, modules: Sequence[Module], **option_overrides: Any) -> list[Any]:
    """Return a compiled kernel or an error message for each of `modules`, which are modified copies of `kernel`.

    Each is compiled with the options of `kernel`, updated with `option_overrides`. The subprocesses run in parallel and
    store their results in Triton's disk cache, from which this process loads them.
    """
    target, options = kernel.compiled.metadata.target, kernel.options | {"ir_override": None} | option_overrides
    environment = sorted(get_cache_invalidating_env_vars().items())
    key_prefix = f"{triton_key()}{kernel.compiled.hash}{option_overrides}{environment}"
    with contextlib.ExitStack() as stack:
        jobs, results = [], []
        for text in map(to_text, modules):
            request = stack.enter_context(write_temporary_ttgir(text)), target, options
            success_marker = DiskCacheEntry("tritonkit.succeeded", key_prefix + text)
            child = None if success_marker.exists() else stack.enter_context(_spawn_compiler(request))
            jobs.append((request, success_marker, child))
        for request, success_marker, child in jobs:
            error_message = child and _wait_for_error(child)
            if child and not error_message:
                success_marker.get_or_build(bytes)
            results.append(error_message or triton.compile(*request))
        return results


@contextlib.contextmanager
def _spawn_compiler(request: object) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-c", _CHILD_SCRIPT, pickle.dumps(request).hex(), *map(str, sys.path)]
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    except OSError as error:
        raise UnsupportedKernel(f"cannot start a compiler subprocess: {error.strerror}") from error
    with child:
        try:
            yield child
        finally:
            child.kill()


def _wait_for_error(child: subprocess.Popen[bytes]) -> str | None:
    """Wait for `child` to exit. Return an error message, or None if it succeeded."""
    try:
        _, stderr = child.communicate(timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"the compiler did not finish in {_TIMEOUT_SECONDS} s"
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"the compiler ended with status {child.returncode}: {last_line[-160:]}" if child.returncode else None
