"""Startup hook of each child process of a check. It joins the parent's check when the process imports Triton."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

_SITE_DIRECTORY = os.path.dirname(__file__)
_IMPORT_ROOT = "../../../../.."  # The directory that contains the tritonkit package.


class _TritonImportHook:
    """A meta path finder that joins the parent's check after the `triton` module has been executed."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "triton":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # Libraries also call `find_spec` to test whether Triton is installed.
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._import_and_join, spec.loader.exec_module)
        return spec

    def _import_and_join(self, exec_module: Any, module: Any) -> None:
        exec_module(module)
        sys.meta_path.remove(self)
        sys.path.append(os.path.normpath(os.path.join(_SITE_DIRECTORY, _IMPORT_ROOT)))
        try:
            importlib.import_module("tritonkit.tools.checker.session").join_parent()
        except Exception as error:  # The child may use a different Python or Triton version.
            with open(os.path.join(os.environ["TRITONKIT_JOURNALS"], f"{os.getpid()}.failed"), "w") as file:
                file.write(str(error))


_is_compile_worker = any("compile_worker" in argument for argument in getattr(sys, "orig_argv", ()))
if os.path.isdir(os.environ.get("TRITONKIT_JOURNALS", "")) and not _is_compile_worker:
    sys.meta_path.insert(0, _TritonImportHook())

sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _SITE_DIRECTORY]
_this_module = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):  # Another `sitecustomize`, which this one shadows.
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this_module)
