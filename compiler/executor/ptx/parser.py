"""Parses inline PTX into a flat list of instructions."""

import re
from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

from tritonkit.compiler.executor.registry import make_unsupported_error

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_IDENTIFIER = re.compile(r"(?<![\w$%.])[A-Za-z_%$][\w$]*")
_PREFIX = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$%]+):(?!:))")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>!?\s*[\w$%]+)\s+)?(?P<mnemonic>[\w.:]+)\s*(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+")
_PLACEHOLDER = re.compile(r"\$\{(?:(\d+)|:uid)\}")  # LLVM's `${0}` is `$0`, and `${:uid}` makes a label unique.
_DECLARATION = re.compile(r"\.(?:reg|param)\s*\.\w+\s+(?P<names>[^.]*)")
_FUNCTION = re.compile(r"\.func \(\.param \.\w+ (\w+)\[\d+\]\) (\w+)\(([^)]*)\)(.*)", re.DOTALL)


class Instruction(NamedTuple):
    guard: str | None  # A predicate register, after "!" if it is negated.
    mnemonic: str
    operands: tuple[str, ...]  # Without whitespace.


class Code(NamedTuple):
    instructions: tuple[Instruction, ...]
    labels: dict[str, int]  # The index of the instruction that follows each label.


class PtxFunction(NamedTuple):
    name: str
    result: str  # The name of its `.param` array.
    parameters: tuple[str, ...]
    code: Code


def split_operand_members(operand: str) -> list[str]:
    """Return the members of a vector `{a,b}` or an argument list `(a,b)`. Any other operand is its only member."""
    return [member for member in operand.strip("{}()").split(",") if member]


def _expand_names(declared: str) -> Iterator[str]:
    """Yield the names of a declaration, in which `r<2>` stands for `r0` and `r1`."""
    for name, count in re.findall(r"([A-Za-z_%$][\w$]*)\s*(?:<\s*(\d+)\s*>)?", declared):
        yield from (f"{name}{index}" for index in range(int(count))) if count else [name]


def parse_code(text: str) -> Code:
    """Parse the statements of `text`. A register that shadows another is renamed, and a repeated label is rejected."""
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    scope = ChainMap[str, str]()  # The unique name of each declared register.

    def resolve_names(operands: str) -> str:
        return "".join(_IDENTIFIER.sub(lambda name: scope.get(name[0], name[0]), operands).split())

    for statement in _PLACEHOLDER.sub(r"$\1", _COMMENT.sub("", text)).split(";"):
        while prefix := _PREFIX.match(statement):
            statement = statement[prefix.end() :]
            if label := prefix["label"]:
                if label in labels:
                    raise make_unsupported_error(f"inline assembly that declares the label {label} twice")
                labels[label] = len(instructions)
            else:
                scope = scope.new_child() if prefix["brace"] == "{" else scope.parents
        if not (statement := statement.strip()) or statement.startswith(".pragma"):
            continue
        if declaration := _DECLARATION.fullmatch(statement):
            for name in _expand_names(declaration["names"]):
                scope[name] = f"{scope[name]}$$" if name in scope else name
        elif not statement.startswith(".") and (match := _INSTRUCTION.fullmatch(statement)):
            operands = _OPERAND.findall(resolve_names(match["operands"]))
            guard = match["guard"] and resolve_names(match["guard"])
            instructions.append(Instruction(guard, match["mnemonic"], tuple(operands)))
        else:
            raise make_unsupported_error(f"the PTX statement {statement[:60]!r}")
    return Code(tuple(instructions), labels)


def parse_function(text: str) -> PtxFunction:
    """Parse a `.func` that takes registers and returns a `.param` array."""
    if not (match := _FUNCTION.fullmatch(text)):
        raise make_unsupported_error(f"the PTX function {text[:60]!r}")
    result, name, parameters, body = match.groups()
    return PtxFunction(
        name, result, tuple(parameter.split()[-1] for parameter in split_operand_members(parameters)), parse_code(body)
    )
