"""Wrappers of a kernel that Triton compiled, and of one launch of it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler.compiler import CompiledKernel

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.arguments import Signature
from tritonkit.compiler.compat.launch_context import LaunchContext
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.ir.locations import SourceLine, get_source_lines
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.ir.portable import normalize_amd_ops
from tritonkit.compiler.ir.types import Type

Grid = tuple[int, int, int]
_TRITON_DIRECTORY = os.path.dirname(triton.__file__) + os.sep
# The compile options that autotuning varies, each with the value at which `Kernel.configuration` omits it.
_TUNING_OPTIONS = {"num_warps": None, "num_stages": None, "num_ctas": 1, "maxnreg": None, "waves_per_eu": 0}

ORIGINAL_LAUNCH = CudaLauncher.__call__


def launch_compiled_kernel(compiled: CompiledKernel, launch: Launch, extra: Sequence[int] = ()) -> None:
    """Launch `compiled` with the grid, stream and arguments of `launch`, bypassing all hooks.

    `extra` holds the values of the parameters that instrumentation appended.
    """
    header = (*launch.grid, launch.stream, compiled.function, compiled.packed_metadata, *launch.hooks)
    if isinstance(compiled._run, CudaLauncher):
        ORIGINAL_LAUNCH(compiled._run, *header, *launch.args, *extra)
    else:
        compiled._run(*header, *launch.args, *extra)
    launch.has_started = True


def convert_to_options(metadata: Any) -> dict[str, Any]:
    """Return the fields of a compiled kernel's `metadata`, with the tuples that JSON turned into lists restored."""

    def restore_tuples(value: Any) -> Any:
        return tuple(map(restore_tuples, value)) if isinstance(value, list) else value

    return {key: restore_tuples(value) for key, value in metadata._asdict().items()}


class Kernel:
    """A `CompiledKernel` with access to its parsed TTGIR, signature and compile options."""

    def __init__(self, compiled: CompiledKernel) -> None:
        self.compiled = compiled
        self.name: str = compiled.name
        self._parameter_names: list[str] = []

    def read_module(self) -> Module:
        """Return a new copy of the kernel's TTGIR, which the caller may modify."""
        if "ttgir" not in self.compiled.asm:
            raise UnsupportedKernel("Triton stored no TTGIR for it: unset TRITON_STORE_BINARY_ONLY and clear its cache")
        return mlir.parse_ttgir(self.compiled.asm["ttgir"], self.compiled.metadata.target)

    @functools.cached_property
    def module(self) -> Module:
        """The kernel's TTGIR with AMD's memory ops normalized. It is shared, so callers must not modify it."""
        return normalize_amd_ops(self.read_module())

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.compiled.src.signature, [arg.type for arg in self.module.kernel.get_body().args])

    def get_parameter_names(self, args: Sequence[Any]) -> list[str]:
        """Return the name of the source argument of each TTGIR parameter. The result is the same for every launch."""
        self._parameter_names = self._parameter_names or self.signature.get_parameter_names(args)
        return self._parameter_names

    @property
    def is_gluon(self) -> bool:
        return self.compiled.src.language.name == "GLUON"

    @functools.cached_property
    def is_dependent(self) -> bool:
        """Whether its launches are programmatic dependent launches, which may overlap the previous kernel."""
        return bool(getattr(self.compiled.metadata, "launch_pdl", False))

    @functools.cached_property
    def is_from_inductor(self) -> bool:
        module_name = getattr(getattr(self.compiled.src, "fn", None), "__module__", "")
        return "inductor" in module_name and self.name.startswith("triton_")

    @property
    def options(self) -> dict[str, Any]:
        """The compile options."""
        options = convert_to_options(self.compiled.metadata)
        # `metadata.num_warps` is the total over all warp-specialized partitions, which is not the option's value.
        return options | {"num_warps": self.module.top.get_integer("ttg.num-warps")}

    @property
    def constants(self) -> str:
        """The `constexpr` arguments, formatted as keyword arguments: `BLOCK=128, STAGES=3`."""
        names = getattr(getattr(self.compiled.src, "fn", None), "arg_names", None)
        constants = self.compiled.src.constants.items() if names else ()
        return ", ".join(f"{names[path[0]]}={value}" for path, value in constants if len(path) == 1)  # type: ignore[index]

    @property
    def configuration(self) -> str:
        """`constants`, followed by the tuning options: `BLOCK=128, num_warps=4, num_stages=3`."""
        options = self.options
        names = [name for name, default in _TUNING_OPTIONS.items() if options.get(name, default) != default]
        return ", ".join(filter(None, [self.constants, *(f"{name}={options[name]}" for name in names)]))

    def compute_layouts(self, module: Module, types: Iterable[Type]) -> dict[Type, Layout]:
        return mlir.compute_layouts(module, types, self.compiled.metadata.target)

    def get_source_line(self, op: Op, module: Module | None = None) -> SourceLine | None:
        """Return the innermost source line of `op` outside the Triton package, or else its innermost line."""
        module = module or self.module
        lines = get_source_lines(module, op.location)
        line = next(
            (line for line in lines if not line.file.startswith(_TRITON_DIRECTORY)), lines[0] if lines else None
        )
        return line and line._replace(file=self.resolve_source_path(line.file))

    def list_source_paths(self) -> dict[str, str]:
        """Return the result of `resolve_source_path` for each file that the IR names."""
        locations = {op.location for op in self.module.top.walk()}
        paths = {line.file for location in locations for line in get_source_lines(self.module, location)}
        return {path: self.resolve_source_path(path) for path in sorted(paths)}

    def resolve_source_path(self, path: str) -> str:
        """Return the current absolute path of the file that the IR calls `path`.

        Triton's cache key ignores file names, so the IR may name the file in which an identical kernel was first
        compiled.
        """
        if saved_path := getattr(self.compiled.src, "source_paths", {}).get(path):  # The kernel of a saved launch.
            return str(saved_path)
        function = getattr(getattr(self.compiled.src, "fn", None), "fn", None)
        kernel_lines = get_source_lines(self.module, self.module.kernel.location)
        if not function or not kernel_lines:
            return os.path.abspath(path)
        cached_path, current_path = (
            os.path.abspath(kernel_lines[0].file),
            os.path.abspath(function.__code__.co_filename),
        )
        if os.path.abspath(path) == cached_path:
            return current_path
        relocated_path = os.path.normpath(
            os.path.join(os.path.dirname(current_path), os.path.relpath(path, os.path.dirname(cached_path)))
        )
        return relocated_path if os.path.exists(relocated_path) else os.path.abspath(path)


@dataclass(slots=True)
class Launch:
    """One call of a kernel's launcher."""

    kernel: Kernel
    grid: Grid
    stream: int
    hooks: tuple[Any, ...]  # Launch metadata and the enter and exit hooks, forwarded to the launcher.
    args: tuple[Any, ...]
    values: tuple[Any, ...] | None = field(default=None, init=False)
    """`args`, perhaps with addresses in place of device tensors. If it is set, the launch has no hook to call."""
    has_started: bool = False  # Set once the kernel may have written memory.
    context: LaunchContext | None = None  # Set by `check`, for `attach_context`.

    @property
    def program_count(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    def run_original(self) -> None:
        launch_compiled_kernel(self.kernel.compiled, self)
