"""ConSan's options. They affect its speed, not its findings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    skip_alias_matrix: bool = True
    """Check a buffer that overlaps no other buffer only against itself. If no buffers overlap, build no matrix."""
    prove_kernels: bool = True
    """Try to prove each kernel for all launches, and replay only the launches that the proof does not cover."""
