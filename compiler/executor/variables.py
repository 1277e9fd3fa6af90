"""Reads a kernel's source variables at a chosen line, as a debugger does.

Triton names each op after the variable that its statement assigns. A *scope* is the chain of calls through which an
op was inlined, and the function that then holds it. Each assignment records its value while the kernel runs, and the
line reads the latest.
"""

import contextlib
import functools
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tritonkit.compiler.compat import mlir
from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch
from tritonkit.compiler.errors import KernelFailed, TritonkitError
from tritonkit.compiler.executor.executor import create_memory, execute_launch
from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.registry import CallKind, Function, implements
from tritonkit.compiler.executor.translation import translate_module
from tritonkit.compiler.executor.values import Array, broadcast_value
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.locations import SourceLine, get_source_frames, get_source_lines
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import Kind, Type

_CALLBACK_OP = "tritonkit.callback"
_READABLE_KINDS = (Kind.INT, Kind.FLOAT, Kind.POINTER, Kind.TENSOR)
_LOOP_HEADER, _LOOP_ARGUMENT = re.compile(r"scf\.for .*"), re.compile(r"%(\w+) = ")
_FUNCTION_HEADER, _PARAMETER = re.compile(r"tt\.func .*"), re.compile(r"%(\w+): ")
_TUPLE_TARGETS = re.compile(r"\s*\w+(\s*,\s*\w+)+\s*=")
_UNIQUE_SUFFIX, _UNNAMED_ARGUMENT = re.compile(r"_\d+$"), re.compile(r"arg\d+")
_callbacks: WeakKeyDictionary[Op, Function] = WeakKeyDictionary()

type _Scope = tuple[SourceLine | Op, ...]


@implements(_CALLBACK_OP, call_kind=CallKind.PROGRAM)
def _get_callback(op: Op) -> Function:
    return _callbacks[op]


class VariableValue(NamedTuple):
    elements: Array
    type: Type


class _Statement(NamedTuple):
    source: SourceLine
    scope: _Scope
    names: tuple[str, ...]  # The last is the variable that it assigns. An `if` or a loop may have added the others.


class _Assignment(NamedTuple):
    scope: _Scope
    name: str
    value: Value
    anchor: Op  # The value is recorded next to this op.
    is_after: bool


class _UnmappedAccessFilter:
    """An observer that suppresses accesses outside every storage, as a check does."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def observe_access(self, op: Op, program_index: int, addresses: Array, *_: Any) -> Array:
        return self._memory.find_region_indices(addresses, 1) >= 0


class _SourceMap:
    """The statements of each op of `module`."""

    def __init__(self, module: Module) -> None:
        self._module, self._ops = module, [op for op in module.top.walk() if op.parent]
        self._users: dict[Value, list[Op]] = {}
        for op in self._ops:
            for operand in op.operands:
                self._users.setdefault(operand, []).append(op)
        self._get_statements = functools.cache(self._parse_statements)

    def _parse_statements(self, op: Op) -> list[_Statement]:
        frames = get_source_frames(self._module, op.location)
        scope: _Scope = tuple(line for line, _ in frames)
        scope += tuple(each for each in op.iter_ancestors() if each.has_trait(Trait.FUNCTION))
        return [_Statement(line, scope[index + 1 :], names) for index, (line, names) in enumerate(frames)]

    def _has_statement(self, op: Op, statement: _Statement) -> bool:
        return any(each[:2] == statement[:2] for each in self._get_statements(op))

    def _iterate_outermost_ops(self) -> Iterator[tuple[Op, _Statement]]:
        """Yield each op with each of its statements, unless a reduction or a loop of that statement encloses it."""
        for op in self._ops:
            is_executable = op.parent and op is not op.parent.ops[-1] and op not in self._module.functions.values()
            for statement in self._get_statements(op) if is_executable else ():
                if not any(self._has_statement(ancestor, statement) for ancestor in op.iter_ancestors()):
                    yield op, statement

    def find_line_ends(self, is_line: Callable[[SourceLine], bool]) -> dict[_Scope, Op]:
        """Return the last op of the selected line in each scope. Ops that were hoisted out of a loop do not count."""
        ends: dict[_Scope, Op] = {}
        for op, (source, scope, _) in self._iterate_outermost_ops():
            if is_line(source) and len(list(op.iter_ancestors())) >= len(list(ends.get(scope, op).iter_ancestors())):
                ends[scope] = op
        return ends

    def iterate_assignments(self) -> Iterator[_Assignment]:
        for op, statement in self._iterate_outermost_ops():
            if op.has_trait(Trait.IF) or (op.name == "arith.select" and not statement.names):
                yield from self._iterate_merges(op, statement.scope)
            elif statement.names and not op.has_trait(Trait.LOOP):
                for value in self._list_final_results(op, statement):
                    yield _Assignment(statement.scope, statement.names[-1], value, op, is_after=True)

    def _list_final_results(self, op: Op, statement: _Statement) -> list[Value]:
        """Return the results of `op` from which `statement` computes nothing else."""
        return [
            value
            for value in op.results
            if not any(user.results and self._has_statement(user, statement) for user in self._users.get(value, ()))
        ]

    def iterate_tuple_assignments(self, resolve_path: Callable[[str], str]) -> Iterator[_Assignment]:
        """Yield the targets of `a, b = ...`, which only the source file names. The ops must be in source order."""
        results: dict[tuple[SourceLine, _Scope], list[Value]] = defaultdict(list)
        for op, statement in self._iterate_outermost_ops():
            values = self._list_final_results(op, statement)
            # The front end leaves unused constants, and unused booleans of its tests for integer overflow.
            is_leftover = op.name in ("arith.constant", "arith.andi")
            results[statement[:2]] += (value for value in values if value in self._users or not is_leftover)
        for (source, scope), values in results.items():
            targets = _TUPLE_TARGETS.match(linecache.getline(resolve_path(source.file), source.line))
            if targets and len(names := re.findall(r"\w+", targets[0])) == len(values):
                for name, value in zip(names, values, strict=True):
                    assert value.producer
                    yield _Assignment(scope, name, value, value.producer, is_after=True)

    def iterate_parameters(self, text: str, kernel_parameter_names: Sequence[str]) -> Iterator[_Assignment]:
        """Yield the parameters of each function. Only the IR's `text` has the names of a called function's."""
        for function, header in zip(self._module.functions.values(), _FUNCTION_HEADER.findall(text), strict=False):
            names = kernel_parameter_names if function is self._module.kernel else _PARAMETER.findall(header)
            for name, value in zip(names, function.get_body().args, strict=False):
                yield _Assignment((function,), name, value, function.get_body().ops[0], is_after=False)

    def _get_names(self, value: Value, scope: _Scope) -> set[str]:
        statements = self._get_statements(value.producer) if value.producer else []
        return {name for statement in statements if statement.scope == scope for name in statement.names}

    def _iterate_merges(self, op: Op, scope: _Scope) -> Iterator[_Assignment]:
        """Yield the results of the `if` statement `op`. Triton adds a variable's name to its value in each branch."""
        branches = [region[0].ops[-1].operands for region in op.regions if region] or [
            [each] for each in op.operands[1:]
        ]
        for result, *values in zip(op.results, *branches, strict=False):
            for name in set.intersection(*(self._get_names(value, scope) for value in values)):
                yield _Assignment(scope, name, result, op, is_after=True)

    def iterate_loop_assignments(self, ttgir: str) -> Iterator[_Assignment]:
        """Yield the index and the carried variables of each `for` loop. Only the text `ttgir` has their names."""
        loops = [op for op in self._ops if op.has_trait(Trait.FOR)]
        for loop, header in zip(loops, _LOOP_HEADER.findall(ttgir), strict=False):
            body, results = loop.get_body(), [None, *loop.results]
            for statement in self._get_statements(loop)[:1]:
                for text, argument, result in zip(_LOOP_ARGUMENT.findall(header), body.args, results, strict=False):
                    name = text if text in statement.names else _UNIQUE_SUFFIX.sub("", text)
                    if result and name in statement.names:
                        yield _Assignment(statement.scope, name, result, loop, is_after=True)
                    if name in statement.names or not (result or _UNNAMED_ARGUMENT.fullmatch(name)):
                        yield _Assignment(statement.scope, name, argument, body.ops[0], is_after=False)


def _read_unoptimized_module(kernel: Kernel) -> Module | None:
    """Return the front end's IR of `kernel`, if it is stored and the executor can run it."""
    if not (text := kernel.compiled.asm.get("source")):
        return None
    try:
        module = mlir.parse_ttgir(text, kernel.compiled.metadata.target)
        translate_module(module)
    except (TritonkitError, RuntimeError):
        return None
    return module if len(module.kernel.get_body().args) == len(kernel.module.kernel.get_body().args) else None


class VariableReader:
    """Reads the variables `names` each time that one program finishes line `line` of the file ending in `file`.

    If `file` is empty, it is the kernel's own. `constants` are names in the kernel that the caller can supply itself.
    The compiled kernel runs if it has the line and all of `names`, and otherwise the front end's unoptimized IR.
    """

    def __init__(self, launch: Launch, names: Sequence[str], file: str, line: int, constants: Sequence[str]) -> None:
        self._launch, self._names, self._line, self._constants = launch, names, line, constants
        kernel = launch.kernel
        kernel_lines = get_source_lines(kernel.module, kernel.module.kernel.location)
        self._file = file or next((kernel.resolve_source_path(each.file) for each in kernel_lines), "")
        try:
            self._find_assignments(kernel.read_module(), is_optimized=True)
        except TritonkitError:
            if not (module := _read_unoptimized_module(kernel)):
                raise
            self._find_assignments(module, is_optimized=False)

    def _find_assignments(self, module: Module, *, is_optimized: bool) -> None:
        kernel, source_map = self._launch.kernel, _SourceMap(module)
        file, line, self._module = self._file, self._line, module
        self._line_ends = source_map.find_line_ends(
            lambda source: source.line == line and f"/{kernel.resolve_source_path(source.file)}".endswith(f"/{file}")
        )
        if not self._line_ends:
            raise TritonkitError(f"{kernel.name} has no compiled code at {file}:{line}: choose another --line")
        text = kernel.compiled.asm["ttgir" if is_optimized else "source"]
        assignments = [
            assignment
            for assignment in (
                *source_map.iterate_parameters(text, kernel.get_parameter_names(self._launch.args)),
                *source_map.iterate_assignments(),
                *source_map.iterate_loop_assignments(text),
                *(() if is_optimized else source_map.iterate_tuple_assignments(kernel.resolve_source_path)),
            )
            if assignment.scope in self._line_ends and assignment.value.type.kind in _READABLE_KINDS
        ]
        constants = self._constants if (module.kernel,) in self._line_ends else ()
        known_names = {assignment.name for assignment in assignments}.union(constants)
        if unknown_names := [name for name in self._names if name not in known_names]:
            raise TritonkitError(
                f"{unknown_names[0]!r} is no variable at line {line}, or the compiler removed it: "
                f"use one of {', '.join(sorted(known_names))}"
            )
        self._assignments = [assignment for assignment in assignments if assignment.name in self._names]

    def run(self, program_id: Grid, on_line: Callable[[dict[str, VariableValue]], None]) -> None:
        """Run the launch, which changes its memory. `on_line` receives the variables assigned so far."""
        variables: dict[_Scope, dict[str, VariableValue]] = {scope: {} for scope in self._line_ends}

        def record_value(assignment: _Assignment, program: Program, value: Any) -> None:
            if program.id == program_id:
                elements = np.array(broadcast_value(value, (type := assignment.value.type).shape))
                variables[assignment.scope][assignment.name] = VariableValue(elements, type)

        def report_line(scope: _Scope, program: Program) -> None:
            if program.id == program_id:
                on_line(variables[scope])

        for scope, op in self._line_ends.items():  # First, so that the assignments of the same op precede it.
            _callbacks[Builder(op, after=True).emit_op(_CALLBACK_OP)] = functools.partial(report_line, scope)
        for assignment in self._assignments:
            builder = Builder(assignment.anchor, after=assignment.is_after)
            _callbacks[builder.emit_op(_CALLBACK_OP, [assignment.value])] = functools.partial(record_value, assignment)
        arguments = self._launch.kernel.signature.flatten_arguments(self._launch.args)
        memory = create_memory(arguments, include_live_tensors=False)
        with contextlib.suppress(KernelFailed):  # The check reports why the launch stops.
            execute_launch(self._launch, arguments, memory, _UnmappedAccessFilter(memory), self._module)
