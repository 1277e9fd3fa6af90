"""The origin and arguments of a launch, captured when it starts so that a later finding can describe them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Self

import numpy as np
import torch
from triton.compiler.compiler import CompiledKernel

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.findings.records import Finding, Frame, LaunchRecord, Scalar, TensorRecord, UncheckedItem
from tritonkit.compiler.findings.stacks import RawStack, capture_stack, resolve_stack

ALLOCATION_SITE = "_tritonkit_allocation_site"
"""The attribute of a storage that holds the `CallSite` which allocated it."""
_SCALAR_TYPES = frozenset((int, float, bool, str, type(None)))
_Tensor, _is_function_mode_enabled = torch.Tensor, torch._C._is_torch_function_mode_enabled


def _capture_arguments(args: Iterable[Any]) -> list[Any]:
    """Return `args` with each tensor replaced by the tuple (dtype, shape, strides, site), and each tuple by a list."""
    if _is_function_mode_enabled():  # A mode, such as a default device, would see each attribute read.
        with torch._C.DisableTorchFunction():
            return _capture_arguments(args)
    captured = list(args)
    for index, value in enumerate(captured):
        if type(value) in _SCALAR_TYPES:
            continue
        if type(tensor := value) is _Tensor or (tensor := get_base_tensor(value)) is not None:
            try:
                site = getattr(tensor.untyped_storage(), ALLOCATION_SITE, None)
                captured[index] = tensor.dtype, tuple(tensor.shape), tensor.stride(), site
            except RuntimeError:  # A nested tensor has no shape or strides.
                captured[index] = None
        elif isinstance(value, tuple):
            captured[index] = _capture_arguments(value)
        else:  # None stands for a `constexpr` object, or a wrapper of a pointer, which may own a tensor.
            captured[index] = value.item() if isinstance(value, np.generic) else None
    return captured


def _iterate_leaves(names: Iterable[str], values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for name, value in zip(names, values, strict=False):
        if isinstance(value, list):
            yield from _iterate_leaves((f"{name}[{index}]" for index in range(len(value))), value)
        else:
            yield name, value


def _encode_scalar(value: Any) -> Scalar:
    """Return `value` as JSON can hold it. JSON has no infinity or NaN."""
    return value if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) else str(value)


@dataclass(slots=True)
class LaunchContext:
    """The raw form of a `LaunchRecord`.

    It is cheap to create before the kernel starts. `detach` then copies what it needs while the GPU is already busy,
    and leaves no reference to a tensor or a frame, so that the context can outlive an asynchronous launch.
    """

    compiled: CompiledKernel
    grid: tuple[int, int, int]
    number: int
    stack: RawStack
    arguments: Sequence[Any]
    frame: FrameType | None = None  # Until `detach`, this stands for `stack`, and `arguments` has the tensors.
    replay: int | None = None
    saved_record: LaunchRecord | None = None  # For a launch that was loaded from a file.
    parameters: list[Any] | None = None
    """If set, a copy of the arguments that are not `constexpr`, which include no tuple. It replaces `arguments`."""

    def detach(self) -> None:
        if frame := self.frame:
            self.frame, self.stack = None, capture_stack(frame)
            self.arguments = () if self.parameters else _capture_arguments(self.arguments)

    def _list_arguments(self) -> Sequence[Any]:
        if not self.parameters:
            return self.arguments
        parameters = iter(self.parameters)
        return [
            None if type == "constexpr" else bool(next(parameters)) if type in ("i1", "u1") else next(parameters)
            for type in self.compiled.src.signature.values()
        ]

    def with_number(self, number: int) -> LaunchContext:
        """Return the context of launch `number`, which repeats this detached one."""
        return LaunchContext(self.compiled, self.grid, number, self.stack, self.arguments, parameters=self.parameters)

    def with_replay(self, replay: int) -> Self:
        """Return the context of this captured launch in replay number `replay` of its CUDA graph, counted from 1."""
        return replace(self, replay=replay)

    def build_record(self) -> LaunchRecord:
        if self.saved_record:
            return self.saved_record
        self.detach()
        source = self.compiled.src
        names = [name if isinstance(name, str) else f"argument {name}" for name in source.signature]
        constants = {
            names[path[0]]: value for path, value in getattr(source, "constants", {}).items() if len(path) == 1
        }
        scalars, tensors = {}, {}
        for name, value in _iterate_leaves(names, self._list_arguments()):
            if isinstance(value, tuple):
                dtype, shape, strides, site = value
                dtype_name = str(dtype).removeprefix("torch.")
                tensors[name] = TensorRecord(dtype_name, shape, strides, site and Frame(*site))
            elif (scalar := constants.get(name) if value is None else value) is not None:
                scalars[name] = _encode_scalar(scalar)
        stack = resolve_stack(self.stack)
        return LaunchRecord(self.compiled.name, self.number, self.replay, self.grid, stack, scalars, tensors)


def attach_context[D: Finding | UncheckedItem](diagnostic: D, *contexts: LaunchContext | None) -> D:
    """Return `diagnostic` with a record of each launch in `contexts`. An unchecked item is returned unchanged."""
    if not isinstance(diagnostic, Finding):
        return diagnostic
    return replace(diagnostic, launches=tuple(context.build_record() for context in contexts if context))
