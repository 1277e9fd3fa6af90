"""Assembly of a kernel's modified PTX."""

from typing import Any

from triton.compiler.compiler import make_backend

from tritonkit.compiler.compat.caching import DiskCacheEntry
from tritonkit.compiler.compat.kernel import Kernel


def assemble_ptx(compiled: Any, ptx: str) -> bytes:
    """Return the cubin for `ptx`, assembled with the options of `compiled` and stored in Triton's disk cache."""

    def assemble() -> bytes:
        target = compiled.metadata.target
        backend = make_backend(target)
        return backend.make_cubin(ptx, {}, backend.parse_options(Kernel(compiled).options), target.arch)

    return DiskCacheEntry("edited.cubin", f"{compiled.hash}{ptx}").get_or_build(assemble)
