"""Serialization of a launch: a NumPy archive of its storages, with a JSON manifest of its TTGIR and arguments.

The file contains no Python code or pickles, and no compiler option is read from it.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import types
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from triton.backends.compiler import Language

from tritonkit.compiler.compat.arguments import get_argument_address, get_base_tensor
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.compat.launch_context import LaunchContext
from tritonkit.compiler.compat.targets import Target, get_target_by_name
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.findings.records import LaunchRecord, parse_launch
from tritonkit.compiler.runtime.virtual_driver import VirtualDriver

FORMAT_VERSION = 1
_DESCRIPTOR_FIELDS = "shape strides block_shape element_strides pixel_box_lower_corner pixel_box_upper_corner".split()
_Metadata = collections.namedtuple("_Metadata", ["target", "num_ctas", "enable_fp_fusion"])


def _view_as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class LaunchSnapshot:
    """A copy of a launch's inputs, taken before it runs."""

    def __init__(self, launch: Launch, arguments: Sequence[Any]) -> None:
        self._kernel, self._context = launch.kernel, launch.context
        self._storage_indices: dict[int, int] = {}
        self._storages: list[torch.Tensor] = []
        kernel, target = launch.kernel, launch.kernel.compiled.metadata.target
        self._manifest = {
            "version": FORMAT_VERSION,
            "triton": require_supported_version(),
            "target": f"sm_{target.arch}" if target.backend == "cuda" else target.arch,
            "name": kernel.name,
            "gluon": kernel.is_gluon,
            "fp_fusion": kernel.options["enable_fp_fusion"],
            "ttgir": kernel.compiled.asm["ttgir"],
            "source": kernel.compiled.asm.get("source"),  # The front end's IR, which has every variable.
            "grid": launch.grid,
            "names": kernel.get_parameter_names(launch.args),
            "arguments": list(map(self._serialize_argument, arguments)),
        }

    def _serialize_argument(self, argument: Any) -> Any:
        if (tensor := get_base_tensor(argument)) is None:
            return argument if isinstance(argument, int | float) else get_argument_address(argument)
        storage = tensor.untyped_storage()
        if self._storage_indices.setdefault(storage.data_ptr(), len(self._storages)) == len(self._storages):
            self._storages.append(_view_as_bytes(storage).clone())
        view = [tensor.storage_offset(), list(tensor.shape), tensor.stride()]
        serialized = {
            "storage": self._storage_indices[storage.data_ptr()],
            "itemsize": tensor.element_size(),
            "view": view,
        }
        if hasattr(argument, "block_shape"):
            serialized["descriptor"] = {
                key: list(value) for key in _DESCRIPTOR_FIELDS if (value := getattr(argument, key, None)) is not None
            }
            serialized["padding"] = argument.padding
        return serialized

    def write(self, path: Path) -> None:
        arrays = (storage.cpu().numpy() for storage in self._storages)
        manifest = self._manifest | {"launch": self._context and dataclasses.asdict(self._context.build_record())}
        manifest["source_paths"] = self._kernel.list_source_paths()
        with path.open("xb") as file:
            np.savez(file, *arrays, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8))


def _deserialize_argument(serialized: Any, storages: Sequence[torch.UntypedStorage]) -> Any:
    if isinstance(serialized, int | float):
        return serialized
    offset, shape, strides = serialized["view"]
    storage, dtype = storages[serialized["storage"]], getattr(torch, f"int{8 * int(serialized['itemsize'])}")
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage).as_strided(shape, strides, offset)
    if "descriptor" not in serialized:
        return tensor
    return types.SimpleNamespace(base=tensor, padding=serialized["padding"], **serialized["descriptor"])


def _deserialize_launch(manifest: dict[str, Any], storages: Sequence[torch.UntypedStorage]) -> tuple[Launch, Target]:
    target, ttgir = get_target_by_name(manifest["target"]), manifest["ttgir"]
    gpu_target, saved_names = VirtualDriver(target).get_current_target(), manifest["names"]
    # A descriptor's parameters share a name. Trailing spaces make the signature's keys unique.
    names = [name + " " * saved_names[:index].count(name) for index, name in enumerate(saved_names)]
    language = Language.GLUON if manifest["gluon"] else Language.TRITON
    source_paths = dict(manifest.get("source_paths", {}))  # Release 0.1.0 saved none.
    compiled = types.SimpleNamespace(
        name=str(manifest["name"]),
        asm={"ttgir": ttgir, "source": manifest.get("source")},
        hash=hashlib.sha256(f"{target.name} {ttgir}".encode()).hexdigest(),
        metadata=_Metadata(gpu_target, 1, bool(manifest.get("fp_fusion", True))),
        src=types.SimpleNamespace(signature=dict.fromkeys(names, "flat"), language=language, source_paths=source_paths),
    )
    kernel = Kernel(compiled)
    compiled.metadata = compiled.metadata._replace(num_ctas=kernel.module.top.get_integer("ttg.num-ctas"))
    arguments = tuple(_deserialize_argument(serialized, storages) for serialized in manifest["arguments"])
    if not len(arguments) == len(names) == len(kernel.module.kernel.get_body().args):
        raise ValueError("the argument count does not match the kernel's parameter count")
    x, y, z = map(int, manifest["grid"])
    saved_launch = manifest.get("launch")  # Release 0.1.0 saved none.
    record = parse_launch(saved_launch) if saved_launch else LaunchRecord(kernel.name, 1, None, (x, y, z), (), {}, {})
    context = LaunchContext(kernel.compiled, record.grid, record.number, [], [], saved_record=record)
    return Launch(kernel, (x, y, z), 0, (), arguments, context=context), target


def load_snapshot(path: str | Path) -> tuple[Launch, Target]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            manifest = json.loads(archive["manifest"].tobytes())
            if manifest["version"] != FORMAT_VERSION:
                raise TritonkitError(f"{path} was saved by a newer tritonkit: upgrade this one")
            if tuple(manifest["triton"]) != require_supported_version():
                version = "{}.{}".format(*manifest["triton"])
                raise TritonkitError(f"{path} holds the IR of Triton {version}: replay it with that release installed")
            arrays = (archive[f"arr_{index}"] for index in range(len(archive.files) - 1))
            storages = [torch.from_numpy(array).clone().untyped_storage() for array in arrays]
            return _deserialize_launch(manifest, storages)
    except OSError as error:
        raise TritonkitError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise TritonkitError(f"{path} is damaged, or is not a launch that `tritonkit check --save` wrote") from None
