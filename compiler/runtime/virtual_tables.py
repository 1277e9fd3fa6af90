"""Edits the virtual table of a C++ object in torch, for behavior that has no Python hook.

The order of a table's entries is read from the headers that torch installs, because it differs between releases.
"""

import ctypes
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

_TORCH_DIRECTORY = Path(torch.__file__).parent
_PREFIX_LENGTH = 2  # In the Itanium ABI, the offset to the top and the type information precede a table's methods.
_PREFIX_BYTES = _PREFIX_LENGTH * ctypes.sizeof(ctypes.c_void_p)
_tables: list[Any] = []  # An object may refer to its table until the process exits.


def load_torch_library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_TORCH_DIRECTORY / "lib" / name))


def read_torch_header(path: str) -> str:
    return (_TORCH_DIRECTORY / "include" / path).read_text()


def list_virtual_methods(*headers: str) -> list[str]:
    """Return the name of each table entry of a class. `headers` declare its bases and then the class itself."""
    text = "".join(map(read_torch_header, headers))
    methods = re.findall(r"\bvirtual\b[^(]*?(~?\w+)\(", re.sub(r"//.*", "", text))
    return [methods[0], *methods]  # The destructor comes first, and has two entries.


def copy_virtual_table(object_address: int, methods: Sequence[str], overrides: Mapping[str, Any]) -> int:
    """Return the address of a copy of an object's table, in which the C functions `overrides` replace methods."""
    table_type = ctypes.c_void_p * (_PREFIX_LENGTH + len(methods))
    start = ctypes.c_size_t.from_address(object_address).value - _PREFIX_BYTES
    table = table_type.from_buffer_copy(table_type.from_address(start))
    for name, function in overrides.items():
        table[_PREFIX_LENGTH + methods.index(name)] = ctypes.cast(function, ctypes.c_void_p)
    _tables.append(table)
    return ctypes.addressof(table) + _PREFIX_BYTES
