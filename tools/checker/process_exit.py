"""Finalizes a check when the process exits through `os._exit` or `os.exec*`, which skip all cleanup."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tritonkit.compiler.runtime.patching import hook_function

_SIGNAL_STATUS_BASE = 128


class ExitListener(Protocol):
    @property
    def owns_report(self) -> bool:
        """False in a child process, whose findings go to its parent."""

    def finalize_report(self, status: int) -> int:
        """Output the report, and return the exit status that replaces `status`."""


@contextlib.contextmanager
def intercept_exit(listener: ExitListener) -> Iterator[None]:
    def exit_process(original: Callable[[int], None], status: int) -> None:
        try:
            status = listener.finalize_report(status)
        finally:
            original(status)

    def replace_process(original: Callable[..., None], path: Any, argv: Any, *environment: Any) -> None:
        """Run the new program as a checked child, because the process that owns the report must survive."""
        if not listener.owns_report:
            listener.finalize_report(0)
            original(path, argv, *environment)
        executable = os.path.join(os.curdir, os.fsdecode(path))  # `exec` does not search PATH.
        child = subprocess.Popen(argv, executable=executable, env=next(iter(environment), None), close_fds=False)
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # The terminal sends SIGINT to the child too.
                child.wait()
        os._exit(child.returncode if child.returncode >= 0 else _SIGNAL_STATUS_BASE - child.returncode)

    with (
        hook_function(os, "_exit", exit_process),
        hook_function(os, "execv", replace_process),
        hook_function(os, "execve", replace_process),
    ):
        yield
