"""Translates the integers and pointers of a kernel to `array_code`, on demand.

A scalar becomes a `Variable` of its own width, and a tensor an `AffineTensor` or a `BoxMask`. A pointer is its byte
offset from its argument. A value that cannot be computed this way is None.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.consan.global_memory.affine_tensors import evaluate_tensor_op, widen_scalar
from tritonkit.compiler.consan.global_memory.array_code import ArrayWriter, Variable
from tritonkit.compiler.consan.proof.control_flow import find_increments, get_carried_values
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import ForOp, MemoryOp, Trait
from tritonkit.compiler.ir.types import I1, Kind, Type

_TEMPLATES = {
    "arith.addi": "{} + {}",
    "arith.subi": "{} - {}",
    "arith.muli": "{} * {}",
    "arith.divsi": "divide_toward_zero({}, {})",
    "arith.ceildivsi": "-(-{} // {})",
    "arith.floordivsi": "{} // {}",
    "arith.minsi": "minimum({}, {})",
    "arith.maxsi": "maximum({}, {})",
    "arith.shli": "{} << {}",
    "arith.shrsi": "{} >> {}",
}
_BITWISE_TEMPLATES = {"arith.andi": "{} & {}", "arith.ori": "{} | {}", "arith.xori": "{} ^ {}"}
_COMPARISON_OPERATORS = {"eq": "==", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="}


def _format_type(type: Type) -> str:
    return "bool" if type == I1 else "int64" if type.kind is Kind.POINTER else f"int{type.bits}"


def _map_variables(value: Any, function: Any) -> Any:
    """Apply `function` to each variable in `value`, which is a variable or a nested collection."""
    if isinstance(value, dict):
        return {key: _map_variables(item, function) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_map_variables(item, function) for item in value])
    return function(value) if isinstance(value, Variable) else value


def _find_realigned_value(op: Op) -> Value | None:
    """Return `x & -n` if `op` computes `(x & -n) / n * n`, an idiom that tells Triton of a value's alignment."""
    quotient = op.operands[0].producer if op.name == "arith.muli" else None
    aligned = quotient.operands[0].producer if quotient and quotient.name == "arith.divsi" else None
    if not (quotient and aligned and aligned.name == "arith.andi"):
        return None
    factor, divisor, mask = (each.operands[1].constant or 0 for each in (op, quotient, aligned))
    return aligned.result if factor == divisor == -mask > 0 and factor.bit_count() == 1 else None


class _LoopDomain(NamedTuple):
    trip_counts: Variable
    iterations: Variable


class ValueTranslator:
    """The values of a kernel in all executions. `load_origins` has the argument of each load to evaluate."""

    def __init__(self, flow: Flow, writer: ArrayWriter, load_origins: dict[Op, int]) -> None:
        self.flow, self.writer, self._load_origins = flow, writer, load_origins
        self._results: dict[object, Any] = {}

    def _memoize(self, key: object, compute: Any) -> Any:
        """Return `compute(key)`. A result that depends on itself, as a recurrence does, is None."""
        if key not in self._results:
            self._results[key] = None
            self._results[key] = compute(key)
        return self._results[key]

    def get_value(self, value: Value) -> Any:
        return self._memoize(value, self._translate_value)

    def get_activity(self, block: Block) -> Variable | None:
        """Return a superset of the executions that run `block`, with every axis of its loops."""
        activity: Variable | None = self._memoize(block, self._translate_activity)
        return activity

    def _get_loop_domain(self, loop: Op) -> _LoopDomain | None:
        domain: _LoopDomain | None = self._memoize(loop, self._translate_loop)
        return domain

    def _emit_programs(self) -> Variable:
        return self.writer.emit_value("list_programs(grid)", rank=1)

    def _translate_activity(self, block: Block) -> Variable | None:
        op, emit = block.parent, self.writer.emit_value
        if op is self.flow.module.kernel:  # An early return is ignored, which only adds executions.
            return emit("ones_like({}, bool)", self._emit_programs())
        if op.has_trait(Trait.FOR):
            return (domain := self._get_loop_domain(op)) and emit("{} < {}", domain.iterations, domain.trip_counts)
        is_supported = op.has_trait(Trait.IF, Trait.WARP_SPECIALIZE, Trait.WORKER_PARTITIONS)
        if not (is_supported and op.parent and (is_active := self.get_activity(op.parent))):
            return None
        if op.has_trait(Trait.IF) and (condition := self.get_value(op.operands[0])):
            return emit("{} & {}" if block is op.get_body() else "{} & ~{}", is_active, condition)
        return is_active

    def _translate_loop(self, loop: Op) -> _LoopDomain | None:
        assert loop.parent
        operands: list[Any] = [*map(self.get_value, loop.control_operands), self.get_activity(loop.parent)]
        if loop.get_flag("unsignedCmp") or not all(operands):
            return None
        trip_counts = self.writer.emit_value("count_trips({}, {}, {}, {})", *operands)
        iterations = self.writer.emit_value("list_iterations({})", trip_counts, rank=trip_counts.rank + 1)
        return _LoopDomain(trip_counts, iterations)

    def _translate_value(self, value: Value) -> Any:
        op = value.owner if isinstance(value.owner, Op) else value.owner.parent
        if value.type.kind is Kind.TENSOR and value.producer and not op.regions and len(op.results) == 1:
            is_affine = value.type.element.kind in (Kind.INT, Kind.POINTER) and not op.has_trait(Trait.LOAD)
            return evaluate_tensor_op(self.writer, op, list(map(self.get_value, op.operands))) if is_affine else None
        if op.has_trait(Trait.WORKER_PARTITIONS):
            return self.get_value(self.flow.get_sources(value)[0])
        if value.type.kind not in (Kind.INT, Kind.POINTER):
            return None
        if op is self.flow.module.kernel and value in (parameters := op.get_body().args):
            source = 0 if value.type.kind is Kind.POINTER else f"arguments[{parameters.index(value)}]"
            return self.writer.emit_value(f"{_format_type(value.type)}({source})")
        if op.has_trait(Trait.FOR):
            return self._translate_loop_value(op, value)
        if op.has_trait(Trait.IF, Trait.SELECT):
            operands = [self.get_value(source) for source in (op.operands[0], *self.flow.get_sources(value))]
            return self.writer.emit_value("where({}, {}, {})[()]", *operands) if all(operands) else None
        return self._translate_scalar_op(op) if value.producer and len(op.results) == 1 else None

    def _translate_loop_value(self, loop: Op, value: Value) -> Variable | None:
        """Translate the induction variable of `loop`, one of its carried values or one of its results."""
        emit, view, is_result = self.writer.emit_value, ForOp(loop), bool(value.producer)
        if not (domain := self._get_loop_domain(loop)):
            return None
        count = domain.trip_counts if is_result else domain.iterations
        if value is loop.get_body().args[0]:
            initial, (sign, increment) = view.start, (1, view.step)
        else:
            index = (loop.results if is_result else get_carried_values(loop)).index(value)
            initial, yielded = view.initial_values[index], loop.get_body().ops[-1].operands[index]
            sign, increment = find_increments(loop).get(get_carried_values(loop)[index], (0, yielded))
        if not all(operands := [self.get_value(initial), self.get_value(increment)]):
            return None
        if sign:
            return emit(f"{{}} {'+' if sign > 0 else '-'} {{}} * {_format_type(value.type)}({{}})", *operands, count)
        history = emit("build_history({}, {}, {})", *operands, domain.iterations)
        if is_result:
            return emit("take_along_axis({}, {}[None], 0)[0]", history, count, rank=count.rank)
        return emit("{}[:-1]", history)

    def _translate_scalar_op(self, op: Op) -> Variable | None:
        emit, type, axis = self.writer.emit_value, op.result.type, op.get_integer("axis")
        if op.result.constant is not None:
            return emit(f"{_format_type(type)}({op.result.constant})")
        if op.name == "tt.get_num_programs":
            return emit(f"int32(grid[{axis}])")
        if op.name == "tt.get_program_id":
            divisions = "".join(f" // grid[{inner_axis}]" for inner_axis in range(axis))
            return emit(f"{{}}{divisions} % grid[{axis}]", self._emit_programs())
        if aligned := _find_realigned_value(op):
            return self.get_value(aligned)
        if op.has_trait(Trait.LOAD) and op not in self._load_origins:
            return None
        if not (op.operands and all(operands := list(map(self.get_value, op.operands)))):
            return None
        if op in self._load_origins:
            storage = emit(f"copy_elements(arguments[{self._load_origins[op]}], {_format_type(type)})")
            loaded, view = emit("load_elements({}, {})", storage, operands[0]), MemoryOp(op)
            return emit("where({1}, {0}, {2})[()]", loaded, *operands[1:]) if view.other else loaded
        if op.name in _BITWISE_TEMPLATES:
            return emit(_BITWISE_TEMPLATES[op.name], *operands)
        if op.operands[0].type == I1:
            return emit(f"{_format_type(type)}({{}})", *operands) if op.name == "arith.extui" else None
        if op.name in ("arith.extsi", "arith.trunci") and type != I1:
            return emit(f"{{}}.astype({_format_type(type)})", *operands)
        if op.name == "arith.remsi":
            return emit("{} - {} * {}", *operands, emit(_TEMPLATES["arith.divsi"], *operands))
        if op.name == "tt.addptr":
            return emit("{} + {}", operands[0], widen_scalar(operands[1]) * type.pointee.itemsize)
        if op.name == "arith.cmpi" and (symbol := _COMPARISON_OPERATORS.get(COMPARISONS[op.get_integer("predicate")])):
            return emit(f"{{}} {symbol} {{}}", *operands)
        return emit(_TEMPLATES[op.name], *operands) if op.name in _TEMPLATES else None


class BranchTranslator(ValueTranslator):
    """The values in one branch inside a loop, for only those iterations of the outermost loop that may take it.

    A persistent kernel's branch for its last tiles then costs little.
    """

    def __init__(self, outer: ValueTranslator, branch: Block, is_active: Variable) -> None:
        super().__init__(outer.flow, outer.writer, outer._load_origins)
        self._outer, self._inner_ops = outer, {nested for op in branch.ops for nested in op.walk()}
        self._iterations = self.writer.emit_value("find_active_iterations({})", is_active, rank=0)
        self._results[branch] = self._select_iterations(is_active)

    def _select_iterations(self, variable: Variable) -> Variable:
        if variable.rank < 2:
            return variable
        return self.writer.emit_value("select_iterations({}, {})", variable, self._iterations)

    def _translate_value(self, value: Value) -> Any:
        if (value.producer or value.owner.parent) in self._inner_ops:
            return super()._translate_value(value)
        return _map_variables(self._outer.get_value(value), self._select_iterations)
