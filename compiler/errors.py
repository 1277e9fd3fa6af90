"""User-facing exceptions. Each message is one line and states the remedy."""


class TritonkitError(Exception):
    """Base class of every exception that tritonkit raises intentionally."""


class UnsupportedSetup(TritonkitError):
    """The installed Triton, the target or the environment is not supported."""


class UnsupportedKernel(TritonkitError):
    """The kernel uses a feature that tritonkit cannot execute or instrument."""


class KernelFailed(TritonkitError):
    """A kernel hit a fatal error: one that aborts or hangs a launch on a GPU."""


class MalformedIR(TritonkitError):
    """The text is not MLIR in generic form."""


class UnbalancedScopes(TritonkitError):
    """A profiling scope's entries and exits do not alternate on every control-flow path."""


class InvalidLaunch(KernelFailed, RuntimeError):
    """The CUDA driver would reject the launch. Triton raises a `RuntimeError` for that, which callers may handle."""


def describe_error(error: Exception) -> str:
    """Return a one-line reason why `error` prevented a kernel from being handled."""
    if isinstance(error, UnsupportedKernel):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"tritonkit failed with {type(error).__name__}: {first_line}"
