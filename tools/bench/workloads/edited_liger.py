"""Kernels of liger-kernel 0.8.7, before and after the edit that the profile advises. It is not a dependency."""

import importlib
import importlib.util
import inspect
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tritonkit.tools.bench.workloads import slow_cases
from tritonkit.tools.bench.workloads.slow_cases import Launcher, SlowCase

type _Edit = tuple[str, str]  # A part of a module's source, and its replacement.

_MORE_PROGRAMS = ("(X.device).multi_processor_count", "(X.device).multi_processor_count * 8")
_MORE_WARPS = ("eps,\n        BLOCK_SIZE=BLOCK_SIZE,", "eps,\n        BLOCK_SIZE=BLOCK_SIZE, num_warps=32,")
_PIPELINING = ("in range(row_start, row_end)", "in tl.range(row_start, row_end, num_stages=3)")
_NO_EDIT = ("", "")


class _LaunchRecorder:
    """Replaces a kernel, and stores its last launch in `launch`."""

    launch: Launcher

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def record_launch(*args: Any, **kwargs: Any) -> None:
            self.launch = partial(self._kernel[grid], *args, **kwargs)

        return record_launch


def _build_launch(module_name: str, kernel_name: str, call: Callable[[Any], torch.Tensor], edit: _Edit) -> Launcher:
    """Return the launch of `kernel_name` that `call`, or its backward pass, makes in an edited copy of a module."""
    source = inspect.getsource(importlib.import_module(f"liger_kernel.ops.{module_name}"))
    if edit[0] not in source:
        raise ValueError(f"liger_kernel.ops.{module_name} does not contain {edit[0]!r}: install version 0.8.7")
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, f"{module_name}.py")).write_text(source.replace(*edit))
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    setattr(module, kernel_name, recorder := _LaunchRecorder(getattr(module, kernel_name)))
    output = call(module)
    if "backward" in kernel_name:
        output.backward(torch.ones_like(output))
    return recorder.launch


def _create_leaf(*shape: int) -> torch.Tensor:
    return slow_cases.create_tensor(*shape, dtype=torch.bfloat16).requires_grad_()


def _call_group_norm(module: Any) -> torch.Tensor:
    tensors = _create_leaf(32, 256, 4096), _create_leaf(256), _create_leaf(256)
    return module.LigerGroupNormFunction.apply(*tensors, 256, 32, 1e-6)


def _call_layer_norm(module: Any) -> torch.Tensor:
    return module.LigerLayerNormFunction.apply(_create_leaf(32768, 768), _create_leaf(768), _create_leaf(768), 1e-6)


def _call_rms_norm(module: Any) -> torch.Tensor:
    return module.LigerRMSNormFunction.apply(_create_leaf(16384, 1024), _create_leaf(1024), 1e-6)


def _call_poly_norm(module: Any) -> torch.Tensor:
    return module.LigerPolyNormFunction.apply(_create_leaf(8192, 2048), _create_leaf(3), _create_leaf())


def _build_cross_entropy(class_count: int) -> Launcher:
    def call_function(module: Any) -> torch.Tensor:
        labels = torch.arange(1024, device="cuda")
        return module.LigerCrossEntropyFunction.apply(_create_leaf(1024, class_count), labels, None)

    return _build_launch("cross_entropy", "liger_cross_entropy_kernel", call_function, _NO_EDIT)


def _create_case(kind: str, name: str, direction: str, call: Callable[[Any], torch.Tensor], edit: _Edit) -> SlowCase:
    build = partial(_build_launch, name, f"_{name}_{direction}_kernel", call)
    return SlowCase(kind, partial(build, _NO_EDIT), partial(build, edit))


LIGER_CASES = {
    "liger_group_norm": _create_case("register-spill", "group_norm", "forward", _call_group_norm, _MORE_WARPS),
    "liger_rms_norm": _create_case("low-occupancy", "rms_norm", "backward", _call_rms_norm, _MORE_PROGRAMS),
    "liger_layer_norm": _create_case("low-occupancy", "layer_norm", "backward", _call_layer_norm, _MORE_PROGRAMS),
    "liger_poly_norm": _create_case("low-occupancy", "poly_norm", "backward", _call_poly_norm, _MORE_PROGRAMS),
    "liger_layer_norm_loop": _create_case("unpipelined-loop", "layer_norm", "backward", _call_layer_norm, _PIPELINING),
    "liger_cross_entropy": SlowCase(
        "unvectorized-access", partial(_build_cross_entropy, 50257), partial(_build_cross_entropy, 50272)
    ),
}
