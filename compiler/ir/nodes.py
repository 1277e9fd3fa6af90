"""The IR as a mutable tree of ops, blocks and values."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tritonkit.compiler.ir.ops import OpView, Trait, get_op_info
from tritonkit.compiler.ir.syntax import parse_dictionary, split_top_level, unquote
from tritonkit.compiler.ir.types import Kind, Type

UNKNOWN_LOCATION = "unknown"


@dataclass(eq=False, repr=False)
class Value:
    type: Type
    owner: Op | Block
    location: str = UNKNOWN_LOCATION  # Set only for block arguments. A result has the location of its op.

    @property
    def producer(self) -> Op | None:
        return self.owner if isinstance(self.owner, Op) else None

    @property
    def constant(self) -> int | None:
        """The value of a scalar or splat integer constant, or None.

        MLIR prints a constant whose elements differ as a list or as a hexadecimal string.
        """
        op = self.producer
        if not op or op.name != "arith.constant" or self.type.element.kind is not Kind.INT:
            return None
        text = op.properties["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")
        return None if text[0] in '["' else int({"true": "1", "false": "0"}.get(text, text))


@dataclass(eq=False, repr=False)
class Block:
    parent: Op
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    def add_arg(self, type: Type, location: str = UNKNOWN_LOCATION) -> Value:
        self.args.append(Value(type, self, location))
        return self.args[-1]


@dataclass(eq=False, repr=False)
class Op:
    """An operation. Properties and attributes are stored as their source text, and the getters parse them on demand."""

    name: str
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    properties: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[list[Block]] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    location: str = UNKNOWN_LOCATION
    parent: Block | None = None
    _module: Module = field(init=False)  # Set only on the top-level op.

    @property
    def module(self) -> Module:
        return [self, *self.iter_ancestors()][-1]._module

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def control_operands(self) -> list[Value]:
        """The condition of a branch or the bounds and step of an `scf.for`. Empty for any other op."""
        is_controlled = self.has_trait(Trait.FOR, Trait.IF, Trait.CONDITIONAL_BRANCH)
        return OpView(self).get_values("condition", "start", "stop", "step") if is_controlled else []

    def has_trait(self, *traits: Trait) -> bool:
        """Return whether this op has any of `traits`."""
        return not get_op_info(self.name).traits.isdisjoint(traits)

    def add_result(self, type: Type) -> Value:
        self.results.append(Value(type, self))
        return self.results[-1]

    def get_body(self, region: int = 0) -> Block:
        return self.regions[region][0]

    def walk(self) -> Iterator[Op]:
        """Yield this op and every nested op, in program order."""
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield op
                    if op.regions:  # Most ops have none, and need no generator of their own.
                        yield from itertools.islice(op.walk(), 1, None)

    def clone(self) -> Op:
        """Return a deep copy without a parent. It shares the operands and successors that are defined outside it."""
        clones: dict[Any, Any] = {}
        top = self._copy_tree(None, clones)
        for op in top.walk():  # A branch may use a value or a block that is defined later.
            op.operands = [clones.get(value, value) for value in op.operands]
            op.successors = [clones.get(block, block) for block in op.successors]
        return top

    def _copy_tree(self, parent: Block | None, clones: dict[Any, Any]) -> Op:
        """Copy this op with its original operands and successors, and record its values and blocks in `clones`."""
        properties, attributes = self.properties.copy(), self.attributes.copy()
        clone = Op(self.name, self.operands, [], properties, attributes, [], self.successors, self.location, parent)
        for result in self.results:
            clones[result] = clone.add_result(result.type)
        for region in self.regions:
            clone.regions.append([Block(clone) for _ in region])
            for block, block_clone in zip(region, clone.regions[-1], strict=True):
                clones[block] = block_clone
                clones |= {arg: block_clone.add_arg(arg.type, arg.location) for arg in block.args}
                block_clone.ops = [op._copy_tree(block_clone, clones) for op in block.ops]
        return clone

    def iter_ancestors(self) -> Iterator[Op]:
        """Yield the enclosing ops, innermost first."""
        op = self
        while op.parent:
            op = op.parent.parent
            yield op

    def get_attribute(self, key: str) -> str | None:
        """Return the text of the property or attribute `key`, or None."""
        return self.properties.get(key, self.attributes.get(key))

    def get_flag(self, key: str) -> bool:
        """Return whether `key` is a unit attribute or is `true`."""
        return self.get_attribute(key) in ("", "true")

    def get_string(self, key: str) -> str:
        return unquote(self.get_attribute(key) or '""')

    def get_integers(self, key: str) -> list[int]:
        """Return the values of the integer, `array<...>` or `dense<...>` attribute `key`. Empty if it is absent."""
        return parse_integers(self.get_attribute(key) or "")

    def get_integer(self, key: str, default: int = 0) -> int:
        return next(iter(self.get_integers(key)), default)

    def get_segments(self) -> list[list[Value]]:
        """Return the operands, grouped by `operandSegmentSizes`."""
        operands = iter(self.operands)
        return [list(itertools.islice(operands, size)) for size in self.get_integers("operandSegmentSizes")]

    def set_segments(self, segments: list[list[Value]]) -> None:
        self.operands = [value for segment in segments for value in segment]
        self.properties["operandSegmentSizes"] = f"array<i32: {', '.join(str(len(s)) for s in segments)}>"


@functools.lru_cache(maxsize=1024)
def _parse_integers(attribute: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"(?<![\w.])-?\d+", attribute.partition(" : ")[0])))


def parse_integers(attribute: str) -> list[int]:
    return list(_parse_integers(attribute))


@dataclass(eq=False, repr=False)
class Module:
    """A parsed module: its top-level op, and the text of each attribute or type alias by name."""

    aliases: dict[str, str]
    top: Op

    def __post_init__(self) -> None:
        self.top._module = self

    @property
    def functions(self) -> dict[str, Op]:
        return {op.get_string("sym_name"): op for op in self.top.get_body().ops if op.has_trait(Trait.FUNCTION)}

    @property
    def kernel(self) -> Op:
        return next(op for op in self.functions.values() if op.get_string("sym_visibility") in ("public", ""))

    @property
    def has_partitions(self) -> bool:
        return any(op.has_trait(Trait.WARP_SPECIALIZE) for op in self.top.walk())

    def get_callee(self, call: Op) -> Op:
        symbol = call.properties["callee"][1:]
        return self.functions[unquote(symbol) if symbol.startswith('"') else symbol]

    def resolve_alias(self, attribute: str) -> str:
        """Return the definition of an alias such as `#blocked`, or `attribute` itself if it is not an alias."""
        return self.aliases.get(attribute, attribute)

    def get_warp_count(self, op: Op) -> int:
        """Return the number of warps that run `op`: that of its warp-specialized partition, or else of the kernel."""
        for inner, outer in itertools.pairwise([op, *op.iter_ancestors()]):
            if outer.has_trait(Trait.WORKER_PARTITIONS):
                index = [region[0] for region in outer.regions].index(inner.parent)  # type: ignore[arg-type]
                return next(outer.iter_ancestors()).get_integers("partitionNumWarps")[index]
            if outer.get_attribute("ttg.num-warps"):
                return outer.get_integer("ttg.num-warps")
        raise AssertionError("the module has no ttg.num-warps")


@functools.lru_cache(maxsize=16)
def _parse_dictionaries(text: str) -> list[dict[str, str]]:
    return [parse_dictionary(entry[1:-1]) for entry in split_top_level(text[1:-1])]


def get_argument_attributes(function: Op) -> list[dict[str, str]]:
    """Return one attribute dictionary for each argument of `function`."""
    declared = [entry.copy() for entry in _parse_dictionaries(function.properties.get("arg_attrs", "[]"))]
    return declared + [{} for _ in function.get_body().args[len(declared) :]]
