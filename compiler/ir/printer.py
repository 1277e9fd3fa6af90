"""A printer for MLIR's generic form, which every supported Triton release can parse."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.syntax import format_dictionary


def format_types(values: Iterable[Value]) -> str:
    return f"({', '.join(value.type.text for value in values)})"


class _Printer:
    def __init__(self, has_locations: bool) -> None:
        self.has_locations = has_locations
        self.value_ids: dict[Value, int] = defaultdict(itertools.count().__next__)
        self.block_ids: dict[Block, int] = defaultdict(itertools.count().__next__)

    def format_values(self, values: Iterable[Value]) -> str:
        return ", ".join(f"%{self.value_ids[value]}" for value in values)

    def format_location(self, location: str) -> str:
        return f" loc({location})" if self.has_locations else ""

    def format_op(self, op: Op, indent: str) -> Iterator[str]:
        line = indent + (f"{self.format_values(op.results)} = " if op.results else "")
        line += f'"{op.name}"({self.format_values(op.operands)})'
        if op.successors:
            line += f"[{', '.join(f'^bb{self.block_ids[block]}' for block in op.successors)}]"
        if op.properties:
            line += f" <{{{format_dictionary(op.properties)}}}>"
        for index, region in enumerate(op.regions):
            yield indent + "}, {" if index else line + " ({"
            for block in region:
                yield from self.format_block(block, indent)
            line = indent + "})"
        if op.attributes:
            line += f" {{{format_dictionary(op.attributes)}}}"
        results = op.result.type.text if len(op.results) == 1 else format_types(op.results)
        yield f"{line} : {format_types(op.operands)} -> {results}{self.format_location(op.location)}"

    def format_block(self, block: Block, indent: str) -> Iterator[str]:
        args = ", ".join(
            f"{self.format_values([arg])}: {arg.type}{self.format_location(arg.location)}" for arg in block.args
        )
        yield f"{indent}^bb{self.block_ids[block]}{f'({args})' if args else ''}:"
        for op in block.ops:
            yield from self.format_op(op, indent + "  ")


def to_text(module: Module, *, locations: bool = True) -> str:
    aliases = [f"{name} = {value}" for name, value in module.aliases.items() if locations or value[:4] != "loc("]
    return "\n".join([*aliases, *_Printer(locations).format_op(module.top, ""), ""])


def clone_module(module: Module) -> Module:
    return Module(module.aliases.copy(), module.top.clone())
