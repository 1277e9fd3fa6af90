"""The supported Triton releases, and feature tests for the differences between them."""

import importlib.util
import re

from tritonkit.compiler.errors import UnsupportedSetup

MIN_VERSION, MAX_VERSION = (3, 6), (3, 9)
_INSTALL_HINT = "run `pip install 'triton>={}.{},<{}.{}'`".format(*MIN_VERSION, MAX_VERSION[0], MAX_VERSION[1] + 1)


def get_barrier_op() -> tuple[str, dict[str, str]]:
    """Return the name and properties of the op that synchronizes the warps of a partition."""
    return ("gpu.barrier", {}) if require_supported_version() < (3, 7) else ("ttg.barrier", {"addrSpace": "1 : i32"})


def require_supported_version() -> tuple[int, int]:
    """Return Triton's `(major, minor)` version, or raise `UnsupportedSetup` if tritonkit cannot use it.

    Call this before importing a module that uses Triton's private API.
    """
    if not importlib.util.find_spec("torch"):
        raise UnsupportedSetup("torch is not installed: run `pip install torch`")
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        raise UnsupportedSetup(f"Triton is not installed: {_INSTALL_HINT}") from None
    major, minor = (int(number) for number in re.findall(r"\d+", triton.__version__)[:2])
    if not MIN_VERSION <= (major, minor) <= MAX_VERSION:
        raise UnsupportedSetup(f"Triton {triton.__version__} is not supported: {_INSTALL_HINT}")
    if triton.knobs.runtime.interpret:
        raise UnsupportedSetup("Triton's interpreter compiles nothing that could be checked: unset TRITON_INTERPRET")
    return major, minor


def has_cluster_shared_mbarriers() -> bool:
    """Return whether an mbarrier with fewer words than the cluster has blocks is shared instead of replicated."""
    return require_supported_version() >= (3, 7)


def has_full_store_waits() -> bool:
    """Return whether a wait for TMA stores can cover their writes to global memory.

    Before Triton 3.8, the wait returns once the stores have read shared memory.
    """
    return require_supported_version() >= (3, 8)
