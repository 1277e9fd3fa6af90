"""Hooks that make Python run child_site/sitecustomize.py in each child process of a script."""

import contextlib
import inspect
import multiprocessing.util
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tritonkit.compiler.runtime.patching import hook_function, set_environment_variable

_SITE_DIRECTORY, _PATH_VARIABLE = str(Path(__file__).absolute().with_name("child_site")), "PYTHONPATH"
_PYTHON_COMMAND = r"(^|[;&|(\n]|-c )\s*(\S+=\S* |env |exec )*\S*python[^\s/]*"
_ISOLATED_PYTHON = re.compile(_PYTHON_COMMAND + r"( -[WX] \S+| -(?![cm] )\S+)* -[bdiqsuvxBOP]*[IES]")
_PATH_REPLACED = re.compile(
    r"\bPYTHONPATH=(?!\S*(\$\{?PYTHONPATH|child_site))|\b(unset|-u) PYTHONPATH\b|\benv -i .*python"
)
_SHELL_SHEBANG = re.compile(r"#!\S*(env )?\w*sh\b")
_MAX_SCRIPT_BYTES = 1 << 20
_POPEN_SIGNATURE = inspect.signature(subprocess.Popen.__init__)


def _prepend_site(path: str | None) -> str:
    directories = path.split(os.pathsep) if path else []
    return os.pathsep.join(directories if _SITE_DIRECTORY in directories else [_SITE_DIRECTORY, *directories])


def _read_shell_scripts(command: str, working_directory: Any) -> Iterator[str]:
    """Yield the text of each shell script that `command` names, directly or through another script."""
    texts, seen_paths = [command], set[str]()
    for text in texts:
        words = re.findall(r"[\w./+-]+", text)
        for index, word in enumerate(words):
            path = os.path.join(os.fsdecode(working_directory or os.curdir), word)
            if text is command and not index:
                path = shutil.which(word) or path
            if path in seen_paths or not os.path.isfile(path) or not os.access(path, os.R_OK):
                continue
            seen_paths.add(path)
            with open(path, encoding="utf-8", errors="replace") as file:
                is_shell_input = index and os.path.basename(words[index - 1]) in ("sh", "bash", "zsh", "source")
                if is_shell_input or word.endswith(".sh") or _SHELL_SHEBANG.match(file.readline(256)):
                    file.seek(0)
                    texts.append(file.read(_MAX_SCRIPT_BYTES))
                    yield texts[-1]


def _ignores_site(command: Any, working_directory: Any = None) -> bool:
    """Return whether `command`, which may be a shell command, starts Python without loading `sitecustomize`."""
    words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
    text = " ".join([os.path.basename(words[0]), *words[1:]] if words[1:] else words)
    texts = [text, *_read_shell_scripts(" ".join(words), working_directory)]
    return any(_ISOLATED_PYTHON.search(script) or _PATH_REPLACED.search(script) for script in texts)


@contextlib.contextmanager
def hook_child_processes(variables: dict[str, str], report_unhooked: Callable[[], None]) -> Iterator[None]:
    """Add the site directory and `variables` to the environment of every child process.

    This holds even if the script passes an explicit environment or overwrites `PYTHONPATH`. `report_unhooked` is called
    for each command that starts Python without loading `sitecustomize`.
    """

    def extend_environment(environment: Mapping[Any, Any] | None) -> dict[str, str] | None:
        if environment is None:  # The child inherits `os.environ`.
            return None
        child_environment = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        return variables | child_environment | {_PATH_VARIABLE: _prepend_site(child_environment.get(_PATH_VARIABLE))}

    def inspect_command(command: Any, working_directory: Any = None) -> None:
        if _ignores_site(command, working_directory):
            report_unhooked()

    def call_with_site(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with set_environment_variable(_PATH_VARIABLE, _prepend_site(os.environ.get(_PATH_VARIABLE))):
            return original(*args, **kwargs)

    def start_popen(original: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
        call = _POPEN_SIGNATURE.bind(process, *args, **kwargs)
        call.arguments["env"] = extend_environment(call.arguments.get("env"))
        call_with_site(original, *call.args, **call.kwargs)
        inspect_command(process.args, call.arguments.get("cwd"))

    def run_system(original: Callable[..., int], command: Any) -> int:
        inspect_command(command)
        return call_with_site(original, command)

    def execute(original: Callable[..., None], path: Any, argv: Any) -> None:
        inspect_command(argv)
        call_with_site(original, path, argv)

    def execute_with_environment(original: Callable[..., Any], path: Any, argv: Any, env: Any, **kwargs: Any) -> Any:
        inspect_command(argv)
        return call_with_site(original, path, argv, extend_environment(env), **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(hook_function(subprocess.Popen, "__init__", start_popen))
        stack.enter_context(hook_function(multiprocessing.util, "spawnv_passfds", call_with_site))
        stack.enter_context(hook_function(os, "system", run_system))
        stack.enter_context(hook_function(os, "execv", execute))
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            stack.enter_context(hook_function(os, name, execute_with_environment))
        for name, value in (variables | {_PATH_VARIABLE: _prepend_site(os.environ.get(_PATH_VARIABLE))}).items():
            stack.enter_context(set_environment_variable(name, value))
        yield
