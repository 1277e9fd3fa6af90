"""Runs a batch of programs in lockstep, so that each op costs one NumPy call for all of them.

At a branch or a loop on which they disagree, each path runs with the programs that take it, and the results are merged.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from tritonkit.compiler.analysis.dataflow import get_branch_senders
from tritonkit.compiler.executor.batch.affine import AffineTensor, build_affine_rule, get_bounds, materialize
from tritonkit.compiler.executor.batch.ops import BATCH_FACTORIES
from tritonkit.compiler.executor.batch.state import Batch, BatchAborted
from tritonkit.compiler.executor.registry import Function, get_implementation, no_op
from tritonkit.compiler.executor.values import Array, count_true, get_batch_shape, to_dtype
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import Kind

# The ops whose serial implementation also accepts a batch axis. A name that ends in "." is a prefix.
_SHARED_OPS = tuple(
    "arith. math. ub.poison tt.addptr tt.approx_divf tt.bitcast tt.broadcast tt.cat tt.clampf tt.expand_dims "
    "tt.extern_elementwise tt.fp_to_fp tt.gather tt.int_to_ptr tt.join tt.mulhiui tt.precise_divf tt.precise_sqrt "
    "tt.ptr_to_int tt.reduce tt.reshape tt.scan tt.split tt.trans ttg.convert_layout ttg.fp4_to_fp "
    "ttg.memdesc_subslice ttg.memdesc_trans ttng.warp_group_dot_wait amdg.in_thread_transpose".split()
)
_NUMERIC_KINDS = (Kind.INT, Kind.FLOAT, Kind.POINTER, Kind.TENSOR)
_MAX_WHILE_ITERATIONS = 1 << 14  # A longer loop may be waiting for a program that lockstep execution holds back.


class _Scope(dict[Value, Any]):
    """The values of the programs in `batch`. Those of an enclosing scope are read from its `selection` of programs."""

    def __init__(self, batch: Batch, parent: _Scope | None = None, selection: Any = None) -> None:
        self.batch, self._parent, self._selection = batch, parent, selection

    def __missing__(self, value: Value) -> Any:
        assert self._parent is not None
        self[value] = selected = _select_programs(self._parent[value], value, self._selection)
        return selected

    def select_programs(self, selection: Array) -> _Scope:
        return _Scope(self.batch.select_programs(selection), self, selection)

    def assign_values(self, values: Sequence[Value], data: Sequence[Any]) -> None:
        self.update(zip(values, data, strict=True))


def _select_programs(data: Any, value: Value, selection: Array) -> Any:
    if isinstance(data, AffineTensor):
        return AffineTensor(_select_programs(data.base, value, selection), data.strides, data.sizes)
    is_varying = value.type.kind in _NUMERIC_KINDS and data is not None and data.ndim > len(value.type.shape)
    return data[selection if len(selection) > 1 else selection[0]] if is_varying else data


_Step = Callable[[_Scope], None]
_Part = tuple[Array, Sequence[Any]]
"""The positions of some of a scope's programs, and their results."""


def _merge_results(results: Sequence[Value | None], parts: Sequence[_Part]) -> list[Any]:
    """Return the data of each of `results` for all the programs in `parts`. None stands for an unused result."""
    if len(parts) == 1:
        return list(parts[0][1])
    merged: list[Any] = []
    program_count = sum(len(positions) for positions, _ in parts)
    for index, result in enumerate(results):
        first = parts[0][1][index]
        if result is None or first is None:
            merged.append(None)
        elif result.type.kind in _NUMERIC_KINDS:
            merged.append(np.empty((program_count, *result.type.shape), to_dtype(result.type)))
            for positions, data in parts:
                merged[-1][positions] = materialize(data[index])
        elif all(data[index] is first for _, data in parts):
            merged.append(first)
        else:
            raise BatchAborted("a buffer or a descriptor differs between programs")
    return merged


def _split_programs(scope: _Scope, condition: Any) -> list[tuple[bool, Array, _Scope]]:
    """Return the outcome, the positions and the scope of each group of programs that agree on `condition`."""
    if (count := count_true(condition)) in (0, condition.size):
        return [(bool(count), np.arange(len(scope.batch.indices)), scope)]
    groups = (True, np.flatnonzero(condition)), (False, np.flatnonzero(~condition))
    return [(outcome, positions, scope.select_programs(positions)) for outcome, positions in groups]


class BatchInterpreter:
    """Translates a module into closures. The constructor raises `BatchAborted` if an op has no batch implementation."""

    def __init__(self, module: Module) -> None:
        if module.top.get_integer("ttg.num-ctas") > 1:
            raise BatchAborted("a cluster")
        self._module, self._steps = module, dict[Block, list[tuple[_Step, list[Value]]]]()
        self._users: dict[Value, list[Op]] = {}
        for op in module.top.walk():
            for operand in op.operands:
                self._users.setdefault(operand, []).append(op)
        types = {result.type for op in module.top.walk() for result in op.results}
        self.max_element_count = max((type.element_count for type in types if type.kind is Kind.TENSOR), default=1)
        self._kernel_blocks = module.kernel.regions[0]
        self._constants: dict[Value, Any] = {}
        for op in itertools.islice(module.top.walk(), 1, None):
            for block in itertools.chain.from_iterable(op.regions):
                self._steps[block] = self._translate_block(block)

    def _create_function_scope(self, batch: Batch) -> _Scope:
        scope = _Scope(batch)
        scope.update(self._constants)
        return scope

    def run_kernel(self, batch: Batch) -> None:
        self._run_region(self._kernel_blocks[0], self._create_function_scope(batch), batch.machine.parameters, ())

    def _translate_block(self, block: Block) -> list[tuple[_Step, list[Value]]]:
        """Return the step of each op but the terminator, and the values that die there, so that memory is reused."""
        steps = {op: step for op in block.ops[:-1] if (step := self._translate_op(op))}
        positions = {inner: index for index, op in enumerate([*steps, block.ops[-1]]) for inner in op.walk()}
        dead_values: list[list[Value]] = [[] for _ in block.ops]
        for value in (result for op in steps for result in op.results if result.type.shape):
            if (users := self._users.get(value)) and all(user in positions for user in users):
                dead_values[max(positions[user] for user in users)].append(value)
        return list(zip(steps.values(), dead_values, strict=False))

    def _run_block(self, block: Block, scope: _Scope, arguments: Sequence[Any]) -> list[Any]:
        """Run `block`, and return the operands of its terminator."""
        scope.assign_values(block.args, arguments)
        for step, dead_values in self._steps[block]:
            step(scope)
            for value in dead_values:
                del scope[value]
        return [scope[operand] for operand in block.ops[-1].operands]

    def _run_region(
        self, block: Block, scope: _Scope, arguments: Sequence[Any], results: Sequence[Value | None]
    ) -> list[Any]:
        """Run `block` and its successors, and return the operands of the last terminator."""
        operands, terminator = self._run_block(block, scope, arguments), block.ops[-1]
        if not terminator.successors:
            return operands
        parts, senders = [], get_branch_senders(terminator)
        for outcome, positions, inner in _split_programs(scope, operands[0] if len(senders) > 1 else np.True_):
            successor, sent = terminator.successors[not outcome], senders[not outcome].values
            parts.append((positions, self._run_region(successor, inner, [inner[value] for value in sent], results)))
        return _merge_results(results, parts)

    def _translate_op(self, op: Op) -> _Step | None:
        """Return the step that runs `op`, or None if it has no effect and its results are now in `_constants`."""
        run = {
            "scf.for": self._run_for,
            "scf.if": self._run_if,
            "scf.while": self._run_while,
            "tt.call": self._run_call,
        }
        if run_op := run.get(op.name):
            used_results = [result if result in self._users else None for result in op.results]
            return lambda scope: scope.assign_values(op.results, run_op(op, scope, used_results))
        if op.name == "tt.make_range":
            size = op.result.type.element_count
            self._constants[op.result] = AffineTensor(np.int32(op.get_integer("start")), (int(size > 1),), (size,))
            return None
        factory = BATCH_FACTORIES.get(op.name)
        function = None if op.has_trait(Trait.CONTAINER) else (factory or get_implementation(op).factory)(op)
        if function is no_op:
            self._constants.update(dict.fromkeys(op.results))
            return None
        if factory and function:
            return self._translate_batch_op(op, function)
        if not function or not any(
            op.name == name or (op.name.startswith(name) and name[-1] == ".") for name in _SHARED_OPS
        ):
            raise BatchAborted(f"{op.name} has no batch implementation")
        step = self._translate_shared_op(op, function)
        if op.regions or any(self._constants.get(operand) is None for operand in op.operands):
            return step
        with np.errstate(all="ignore"):
            step(cast(_Scope, self._constants))  # A shared op uses its scope only as a dictionary.
        return None

    def _translate_batch_op(self, op: Op, function: Function) -> _Step:
        affine_count = int(op.has_trait(Trait.LOAD, Trait.STORE, Trait.ASYNC_COPY))

        inputs, results = op.operands, op.results
        tensor_indices = [
            index for index, value in enumerate(inputs) if index >= affine_count and value.type.kind is Kind.TENSOR
        ]

        def run_op(scope: _Scope) -> None:
            operands = [scope[value] for value in inputs]
            for index in tensor_indices:
                operands[index] = materialize(operands[index])
            result = function(scope.batch, *operands)
            if len(results) == 1:
                scope[results[0]] = result
            elif results:
                scope.assign_values(results, result)

        return run_op

    def _translate_shared_op(self, op: Op, function: Function) -> _Step:
        operands, results, affine_rule = op.operands, op.results, build_affine_rule(op, function)
        if op.regions:
            return self._translate_combining_op(op, function)
        if op.name == "arith.andi" and op.result.type.element.bits == 1:
            function = _combine_masks

        if len(operands) == len(results) == 1:
            return _build_unary_step(operands[0], op.result, function, affine_rule)
        if len(operands) == 2 and len(results) == 1:
            return _build_binary_step(operands[0], operands[1], op.result, function, affine_rule)

        def run_op(scope: _Scope) -> None:
            data, result = [scope[operand] for operand in operands], None
            if AffineTensor in map(type, data):
                result = affine_rule and affine_rule(*data)
                data = data if result is not None else list(map(materialize, data))
            if result is None:
                result = function(*data)
            if len(results) == 1:
                scope[results[0]] = result
            else:
                scope.update(zip(results, result, strict=True))

        return run_op

    def _translate_combining_op(self, op: Op, function: Function) -> _Step:
        """Translate a reduction or a scan. Its region runs on arrays, in which the batch axis is not the first."""
        body = op.get_body()
        inner_values = {*body.args, *(result for inner in body.ops for result in inner.results)}
        captured = {value for inner in body.ops for value in inner.operands} - inner_values
        if len(op.regions[0]) > 1 or any(inner.regions or inner.has_trait(Trait.CALL) for inner in body.ops):
            raise BatchAborted("a combine region with control flow")

        def run_op(scope: _Scope) -> None:
            if any(get_batch_shape(scope[value], 0) for value in captured):
                raise BatchAborted("a combine region uses a value that differs between programs")
            operands = (materialize(scope[value]) for value in op.operands)
            result = function(lambda *arrays: self._run_block(body, scope, arrays), *operands)
            scope.assign_values(op.results, result if len(op.results) > 1 else [result])

        return run_op

    def _run_call(self, op: Op, scope: _Scope, results: Sequence[Value | None]) -> list[Any]:
        arguments = [scope[operand] for operand in op.operands]
        body = self._module.get_callee(op).get_body()
        return self._run_region(body, self._create_function_scope(scope.batch), arguments, results)

    def _run_if(self, op: Op, scope: _Scope, results: Sequence[Value | None]) -> list[Any]:
        parts = [
            (positions, self._run_block(region[0], inner, ()) if (region := op.regions[not outcome]) else [])
            for outcome, positions, inner in _split_programs(scope, scope[op.operands[0]])
        ]
        return _merge_results(results, parts)

    def _retire_programs(
        self, scope: _Scope, positions: Array, condition: Any, values: Sequence[Value], parts: list[_Part]
    ) -> tuple[_Scope, Array] | None:
        """Append `values` to `parts` for the programs whose `condition` is false. Return the others, if any."""
        remaining = None
        for outcome, selection, inner in _split_programs(scope, condition):
            if outcome:
                remaining = inner, positions[selection]
            else:
                parts.append((positions[selection], [inner[value] for value in values]))
        return remaining

    def _run_for(self, op: Op, scope: _Scope, results: Sequence[Value | None]) -> list[Any]:
        body, (start, stop, step, *initial_values) = op.get_body(), op.operands
        index, *iter_args = body.args
        if get_bounds(scope[step])[0] <= 0 or (
            op.get_flag("unsignedCmp") and min(get_bounds(scope[bound])[0] for bound in (start, stop)) < 0
        ):
            raise BatchAborted("a loop whose step or unsigned bound is negative")
        scope.assign_values(body.args, [scope[value] for value in (start, *initial_values)])
        # The trip counts are stored under `stop`'s type but a key of their own, so that they follow the programs.
        trip_counts = Value(index.type, body)
        scope[trip_counts] = -((scope[start].astype(np.int64) - scope[stop]) // scope[step])
        positions, parts, iteration = np.arange(len(scope.batch.indices)), list[_Part](), 0
        while remaining := self._retire_programs(scope, positions, scope[trip_counts] > iteration, iter_args, parts):
            scope, positions = remaining
            arguments, common_count = [scope[value] for value in body.args], get_bounds(scope[trip_counts])[0]
            for _ in range(iteration, common_count):
                arguments = [arguments[0] + scope[step], *self._run_block(body, scope, arguments)]
            scope.assign_values(body.args, arguments)
            iteration = common_count
        return _merge_results(results, parts)

    def _run_while(self, op: Op, scope: _Scope, results: Sequence[Value | None]) -> list[Any]:
        before, after = op.get_body(0), op.get_body(1)
        forwarded, arguments = before.ops[-1].operands[1:], [scope[value] for value in op.operands]
        positions, parts = np.arange(len(scope.batch.indices)), list[_Part]()
        for _ in range(_MAX_WHILE_ITERATIONS):
            condition = self._run_block(before, scope, arguments)[0]
            if not (remaining := self._retire_programs(scope, positions, condition, forwarded, parts)):
                return _merge_results(results, parts)
            scope, positions = remaining
            arguments = self._run_block(after, scope, [scope[value] for value in forwarded])
        raise BatchAborted("a loop may be waiting for another program")


def _build_unary_step(operand: Value, result: Value, function: Function, affine_rule: Function | None) -> _Step:
    def run_op(scope: _Scope) -> None:
        x = scope[operand]
        scope[result] = (
            function(x) if type(x) is not AffineTensor else affine_rule(x) if affine_rule else function(x.elements)
        )

    return run_op


def _build_binary_step(
    left: Value, right: Value, result: Value, function: Function, affine_rule: Function | None
) -> _Step:
    """Return the step of a shared op with two operands. Most ops have two, and this step builds no list."""

    def run_op(scope: _Scope) -> None:
        a, b = scope[left], scope[right]
        if type(a) is not AffineTensor and type(b) is not AffineTensor:
            scope[result] = function(a, b)
        elif affine_rule and (affine_result := affine_rule(a, b)) is not None:
            scope[result] = affine_result
        else:
            scope[result] = function(materialize(a), materialize(b))

    return run_op


def _combine_masks(a: Any, b: Any) -> Any:
    """Return `a & b`. NumPy is slow for a scalar operand, which is common because comparisons of ranges give one."""
    if a.ndim and b.ndim:
        return a & b
    scalar, other = (b, a) if a.ndim else (a, b)
    return other if scalar else scalar
