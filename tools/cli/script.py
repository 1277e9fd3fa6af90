"""Runs a user's script or module as `python` would."""

import atexit
import contextlib
import importlib.util
import os
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.text import escape_control_characters
from tritonkit.tools.checker.output import print_diagnostic

EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class Script:
    name: str
    args: Sequence[str]
    is_module: bool

    def prepare_environment(self) -> None:
        """Set `sys.path` and `sys.argv`. Raise `TritonkitError` if the script or module does not exist."""
        sys.argv = [self.name, *self.args]
        if not self.is_module:
            if not os.path.isfile(self.name):
                raise TritonkitError(f"there is no script {self.name!r}: give its path, or a module with -m")
            sys.path.insert(0, os.path.dirname(os.path.realpath(self.name)))
            return
        sys.path.insert(0, os.getcwd())
        # Resolving a submodule would import its parent package before the check starts.
        with contextlib.suppress(ValueError, ImportError):
            if importlib.util.find_spec(self.name.partition(".")[0]):
                return
        raise TritonkitError(f"there is no module {self.name!r}: install it, or run from its parent directory")

    def run(self) -> int:
        """Run the script and Python's exit sequence, and return the exit status. A forked child exits instead.

        The exit sequence is included because threads, unjoined `multiprocessing` children and `atexit` handlers may
        still launch kernels.
        """
        original_pid, status = os.getpid(), self._run_main_module()
        with contextlib.suppress(KeyboardInterrupt):
            threading._shutdown()  # type: ignore[attr-defined]
        if os.getpid() != original_pid:
            sys.exit(status)
        atexit._run_exitfuncs()
        return status

    def _run_main_module(self) -> int:
        """Run the script as `__main__` and return its exit status. Print an uncaught exception as Python does."""
        try:
            if self.is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                _run_file(os.path.abspath(self.name))
        except SystemExit as exit_request:
            if isinstance(exit_request.code, int | None):
                return exit_request.code or 0
            print_diagnostic(str(exit_request.code))
            return 1
        except BaseException as error:
            _print_exception(error)
            return EXIT_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


def _run_file(path: str) -> None:
    """Run `path` as Python does. Unlike `runpy`, keep `sys.argv[0]` as typed while the code has an absolute path."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _print_exception(error: BaseException) -> None:
    """Print `error`, omitting the leading traceback frames of this module and of `runpy`."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    if isinstance(error, TritonkitError):
        print_diagnostic(escape_control_characters(f"tritonkit: stopped the script: {error}"))
    else:
        print_diagnostic("".join(traceback.format_exception(type(error), error, frames)).rstrip("\n"))
