"""The exceptions that `matmul` raises."""

from tritonkit.compiler.errors import TritonkitError


class InvalidOperands(TritonkitError, RuntimeError):
    """The arguments of `matmul` are invalid. It is a RuntimeError, like the errors of `torch.matmul`."""


class InvalidConfig(TritonkitError):
    """`Options.config` cannot compute this matmul on this GPU."""
