"""TTGIR types. A type is identified by its text, from which the other fields are derived."""

from __future__ import annotations

import enum
import functools
import math
import re
from dataclasses import dataclass, field

from tritonkit.compiler.ir.syntax import split_top_level


class Kind(enum.Enum):
    INT = enum.auto()
    FLOAT = enum.auto()
    POINTER = enum.auto()
    TENSOR = enum.auto()
    MEMDESC = enum.auto()
    DESCRIPTOR = enum.auto()
    OTHER = enum.auto()


_SHAPED_KINDS = {"tensor": Kind.TENSOR, "!ttg.memdesc": Kind.MEMDESC, "!tt.tensordesc": Kind.DESCRIPTOR}


@dataclass(frozen=True)
class Type:
    text: str
    kind: Kind = field(compare=False)
    bits: int = field(default=0, compare=False)
    shape: tuple[int, ...] = field(default=(), compare=False)
    inner: Type | None = field(default=None, compare=False)
    encoding: str = field(default="", compare=False)

    def __str__(self) -> str:
        return self.text

    @property
    def element(self) -> Type:
        """The element type of a shaped type. Any other type is its own element type."""
        return self.inner if self.inner and self.kind is not Kind.POINTER else self

    @property
    def pointee(self) -> Type:
        """The pointee type of a pointer or a tensor of pointers."""
        pointee = self.element.inner
        assert pointee is not None, f"{self} is neither a pointer nor a tensor of pointers"
        return pointee

    @property
    def has_pointers(self) -> bool:
        return self.kind is not Kind.MEMDESC and self.element.kind is Kind.POINTER

    @property
    def itemsize(self) -> int:
        return max(1, self.element.bits // 8)

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    def with_element(self, element: Type) -> Type:
        """Return a tensor type of `element` with this shape and layout, or `element` if this is not a tensor."""
        return get_tensor_type(self.shape, element, self.encoding) if self.kind is Kind.TENSOR else element


@functools.cache
def parse_type(text: str) -> Type:
    if scalar_match := re.fullmatch(r"([su]?i|b?f)(\d+)\w*", text):
        return Type(text, Kind.INT if scalar_match[1].endswith("i") else Kind.FLOAT, bits=int(scalar_match[2]))
    name, _, body = text.partition("<")
    parts = split_top_level(body[:-1])
    if name == "!tt.ptr":
        return Type(text, Kind.POINTER, bits=64, inner=parse_type(parts[0]))
    if name not in _SHAPED_KINDS:
        return Type(text, Kind.OTHER)
    if parts[0].startswith("tensor<"):  # Older Triton releases print a descriptor's block as a tensor type.
        parts = split_top_level(parts[0][len("tensor<") : -1])
    dims = re.match(r"(?:\d+x)*", parts[0])
    assert dims is not None
    shape = tuple(int(dim) for dim in dims[0].split("x")[:-1])
    element = parse_type(parts[0][dims.end() :])
    return Type(text, _SHAPED_KINDS[name], shape=shape, inner=element, encoding=parts[1] if len(parts) > 1 else "")


def get_tensor_type(shape: tuple[int, ...], element: Type, encoding: str) -> Type:
    dims = "".join(f"{dim}x" for dim in shape)
    return parse_type(f"tensor<{dims}{element}, {encoding}>" if encoding else f"tensor<{dims}{element}>")


def get_integer_type(bits: int) -> Type:
    return parse_type(f"i{bits}")


I1, I32, I64 = get_integer_type(1), get_integer_type(32), get_integer_type(64)
