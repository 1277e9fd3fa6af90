"""A parser for MLIR's generic form as MLIR prints it: one op, block label or region delimiter per line."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

from tritonkit.compiler.errors import MalformedIR
from tritonkit.compiler.ir.nodes import UNKNOWN_LOCATION, Block, Module, Op, Value
from tritonkit.compiler.ir.syntax import find_closing_bracket, parse_dictionary, split_top_level
from tritonkit.compiler.ir.types import Type, parse_type

_OP_HEADER = re.compile(r'(?:(%[^"]+) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])? ?')
_LABEL = re.compile(r"(\^\w+)(?:\((.*)\))?:(?:\s*//.*)?")


@dataclass
class _RegionScope:
    """The values and blocks that an open region defines, and the operand names that are still unresolved."""

    owner: Op
    result_names: str
    values: dict[str, Value] = field(default_factory=dict)
    blocks: dict[str, Block] = field(default_factory=dict)
    unresolved_uses: list[tuple[Op, int, str]] = field(default_factory=list)

    def get_block(self, label: str) -> Block:
        return self.blocks.setdefault(label, Block(self.owner))

    def get_current_block(self) -> Block:
        blocks = self.owner.regions[-1]
        if not blocks:
            blocks.append(Block(self.owner))
        return blocks[-1]


class _Parser:
    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        self.root = Op("root", regions=[[]])
        self.scopes = [_RegionScope(self.root, "")]

    def parse_line(self, line: str) -> None:
        if line.startswith(("#", "!")):
            name, value = line.split(" = ", 1)
            self.aliases[name] = value
        elif label := _LABEL.fullmatch(line):
            self._start_block(label[1], label[2] or "")
        elif line == "}, {":
            scope = self._close_region()
            self._open_region(scope.owner, scope.result_names)
        elif line.startswith("}) "):
            scope = self._close_region()
            self._finish_op(scope.owner, scope.result_names, line[3:])
        elif header := _OP_HEADER.match(line):
            self._start_op(header, line[header.end() :])
        elif line and not line.startswith("//"):
            raise ValueError("not an op in generic form")

    def _start_block(self, label: str, args: str) -> None:
        scope = self.scopes[-1]
        block = scope.get_block(label)
        scope.owner.regions[-1].append(block)
        for arg in split_top_level(args):
            name, type_and_location = arg.split(": ", 1)
            type, location = _split_location(type_and_location)
            scope.values[name] = block.add_arg(parse_type(type), location)

    def _start_op(self, header: re.Match[str], rest: str) -> None:
        scope = self.scopes[-1]
        block = scope.get_current_block()
        labels = (header[4] or "").replace(",", " ").split()
        op = Op(header[2], parent=block, successors=list(map(scope.get_block, labels)))
        block.ops.append(op)
        for operand_index, name in enumerate(header[3].replace(",", " ").split()):
            op.operands.append(None)  # type: ignore[arg-type]  # A branch may use a value defined later.
            scope.unresolved_uses.append((op, operand_index, name))
        if rest.startswith("<{"):
            end = find_closing_bracket(rest, 0)
            op.properties, rest = parse_dictionary(rest[2 : end - 1]), rest[end + 2 :]
        if rest == "({":
            self._open_region(op, header[1] or "")
        else:
            self._finish_op(op, header[1] or "", rest)

    def _finish_op(self, op: Op, result_names: str, rest: str) -> None:
        if rest.startswith("{"):
            end = find_closing_bracket(rest, 0)
            op.attributes, rest = parse_dictionary(rest[1:end]), rest[end + 2 :]
        if not rest.startswith(": ("):
            raise ValueError("the op has no type")
        signature, op.location = _split_location(rest)
        for name, type in zip(_expand_names(result_names), _parse_result_types(signature), strict=True):
            self.scopes[-1].values[name] = op.add_result(type)

    def _open_region(self, op: Op, result_names: str) -> None:
        op.regions.append([])
        self.scopes.append(_RegionScope(op, result_names))

    def _close_region(self) -> _RegionScope:
        scope = self.scopes.pop()
        for op, operand_index, name in scope.unresolved_uses:
            if name in scope.values:
                op.operands[operand_index] = scope.values[name]
            else:
                self.scopes[-1].unresolved_uses.append((op, operand_index, name))
        return scope


def _split_location(text: str) -> tuple[str, str]:
    type_text, separator, location = text.partition(" loc(")
    return type_text, location[:-1] if separator else UNKNOWN_LOCATION


@functools.lru_cache(maxsize=1024)
def _parse_result_types(signature: str) -> list[Type]:
    """Return the result types of `: (operand types) -> result types`."""
    text = signature[find_closing_bracket(signature, 2) + len(") -> ") :]
    return [parse_type(type) for type in (split_top_level(text[1:-1]) if text.startswith("(") else [text])]


def _expand_names(text: str) -> list[str]:
    """Expand the result list `%a:2, %b` to `%a#0`, `%a#1` and `%b`."""
    groups = (group.strip().partition(":") for group in text.split(",") if group)
    return [f"{name}#{i}" if count else name for name, _, count in groups for i in range(int(count or 1))]


def parse_module(text: str) -> Module:
    """Parse `text` in generic form. Raise `MalformedIR` if it is invalid."""
    parser = _Parser()
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            parser.parse_line(line.strip())
        except (ValueError, IndexError, MalformedIR) as error:
            raise MalformedIR(f"line {line_number}: {error}: {line.strip()[:80]}") from None
    if len(parser.scopes) != 1 or not parser.root.regions[0]:
        raise MalformedIR("unexpected end of text: the module is incomplete")
    if undefined := parser.scopes[0].unresolved_uses:
        raise MalformedIR(f"{undefined[0][2]} is used but never defined")
    top = parser.root.get_body().ops[0]
    top.parent = None
    return Module(parser.aliases, top)
