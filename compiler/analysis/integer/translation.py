"""Translates a kernel's integer and pointer values into expressions, once for all launches and all queries."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import (
    Element,
    Inequality,
    get_branch_inequalities,
    get_implied_inequalities,
)
from tritonkit.compiler.analysis.integer.nodes import (
    Alternative,
    Argument,
    BasePointer,
    Choice,
    Constant,
    Constraint,
    Expression,
    Extremum,
    InductionVariable,
    Product,
    ProgramCount,
    ProgramId,
    Quotient,
    Recurrence,
    Remainder,
    Scope,
    Sum,
    TensorIndex,
    Unknown,
    Unsigned,
)
from tritonkit.compiler.analysis.integer.operators import Operator, get_operator
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.analysis.partitions import may_repeat
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, SourceOp, Trait
from tritonkit.compiler.ir.types import Kind, Type

_MIN_BITS = 8  # Booleans are not interpreted as numbers.
_MAX_UPDATE_DEPTH = 128  # Nested sums in the update of a loop-carried variable; limited by Python's stack.


class AccessExpression(NamedTuple):
    """The address of one element of an access, and what holds whenever that element is active."""

    address: Expression
    mask_constraints: tuple[Constraint, ...]
    constraints: tuple[Constraint, ...]  # Those of the enclosing branches, followed by `mask_constraints`.


class LoopNest(NamedTuple):
    """What repeats an op within one program."""

    loops: tuple[InductionVariable | None, ...]  # None for an `scf.while`.
    call_sites: tuple[LoopNest, ...]  # Of the op's function; empty for the kernel.


class _UntranslatedOperandError(Exception):
    def __init__(self, element: Element) -> None:
        self.element = element


class ExpressionGraph:
    """The expressions of one kernel. Each element is translated on first use, so the module must not change."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._kernel = flow, flow.module.kernel
        self.parameter_count = len(self._kernel.get_body().args)
        self._expressions: dict[Element, Expression] = {}
        self._interned: dict[tuple[Any, ...], Any] = {}
        self._accesses: dict[tuple[Op, Value, Value | None], AccessExpression] = {}
        self._loop_nests: dict[Op, LoopNest] = {}
        self._pending_updates: list[tuple[Recurrence, Element]] = []
        self._lock = threading.Lock()

    def get_expression(self, element: Element) -> Expression:
        if element not in self._expressions:
            with self._lock:
                self._translate_with_operands(element)
                while self._pending_updates:
                    variable, update = self._pending_updates.pop()
                    variable.increment = self._find_increment(variable, self._translate_with_operands(update))
        return self._expressions[element]

    def get_constraints(self, inequalities: Iterable[Inequality]) -> tuple[Constraint, ...]:
        return tuple(
            Constraint(self.get_expression(lesser), self.get_expression(greater), margin)
            for lesser, greater, margin in inequalities
        )

    def get_access(self, access: PointerAccess) -> AccessExpression:
        key = access.op, access.pointer, access.mask
        if key not in self._accesses:
            inequalities = get_implied_inequalities(Element.from_value(access.mask), True) if access.mask else ()
            mask_constraints = self.get_constraints(inequalities)
            constraints = self.get_constraints(get_branch_inequalities(access.op)) + mask_constraints
            address = self.get_expression(Element.from_value(access.pointer))
            self._accesses[key] = AccessExpression(address, mask_constraints, constraints)
        return self._accesses[key]

    def list_invariant_expressions(self, dim: int) -> set[Expression]:
        """Return the translated expressions that are known not to depend on the index along dimension `dim`."""
        with self._lock:
            return {node for element, node in self._expressions.items() if dim not in element.dims}

    def get_induction_variable(self, loop: Op) -> InductionVariable:
        return _get_loop_node(self.get_expression(Element(loop.get_body().args[0], ())))

    def get_loop_nest(self, op: Op) -> LoopNest:
        if op not in self._loop_nests:
            module, loops, calls = self._flow.module, list[InductionVariable | None](), []
            for outer in op.iter_ancestors():
                if outer.has_trait(Trait.LOOP):
                    loops.append(self.get_induction_variable(outer) if outer.has_trait(Trait.FOR) else None)
                elif outer.has_trait(Trait.FUNCTION) and outer is not self._kernel:
                    calls = [
                        call
                        for call in module.top.walk()
                        if call.has_trait(Trait.CALL) and module.get_callee(call) is outer
                    ]
            self._loop_nests[op] = LoopNest(tuple(loops), tuple(map(self.get_loop_nest, calls)))
        return self._loop_nests[op]

    def _translate_with_operands(self, root: Element) -> Expression:
        """Translate `root` depth first with an explicit stack: an unrolled loop chains thousands of ops."""
        stack = [root]
        while root not in self._expressions:
            try:
                self._expressions[stack[-1]] = self._translate(stack[-1])
                stack.pop()
            except _UntranslatedOperandError as error:
                stack.append(error.element)
        return self._expressions[root]

    def _get_operand(self, element: Element) -> Expression:
        """Return the expression of `element`, or abort `_translate`, which is retried once `element` has one."""
        if element not in self._expressions:
            raise _UntranslatedOperandError(element)
        return self._expressions[element]

    def _translate(self, element: Element) -> Expression:
        value, expression = element.value, None
        if _is_interpreted(value.type):
            if isinstance(value.owner, Block):
                expression = self._translate_block_argument(value.owner, element)
            else:
                expression = self._translate_result(value.owner, element)
        is_pointer = value.type.has_pointers
        return expression or Unknown(value.type.element.bits or 64, self._get_scope(value), is_pointer=is_pointer)

    def _get_scope(self, value: Value) -> Scope:
        """Return the scope that the position of `value` in the IR guarantees, whatever its operands are."""
        if value.owner is self._kernel.get_body():
            return Scope.LAUNCH
        is_defined_once = value.producer and value.type.element_count == 1 and not may_repeat(value.producer)
        return Scope.PROGRAM if is_defined_once else Scope.ELEMENT

    def _translate_block_argument(self, block: Block, element: Element) -> Expression | None:
        op, index = block.parent, block.args.index(element.value)
        bits, is_pointer = element.value.type.element.bits, element.value.type.has_pointers
        if block is self._kernel.get_body():
            return (
                BasePointer(bits, Scope.LAUNCH, is_pointer=True) if is_pointer else Argument(bits, Scope.LAUNCH, index)
            )
        sources = [Element.from_value(source, element.dims) for source in self._flow.get_sources(element.value)]
        if op.has_trait(Trait.WORKER_PARTITIONS):
            return self._get_operand(sources[0])
        if not op.has_trait(Trait.FOR):
            return None
        if index == 0:
            return self._translate_induction_variable(op, bits)
        loop = _get_loop_node(self._get_operand(Element(block.args[0], ())))
        variable = Recurrence(bits, Scope.ELEMENT, loop, self._get_operand(sources[0]), is_pointer=is_pointer)
        self._pending_updates.append((variable, sources[1]))
        return variable

    def _translate_induction_variable(self, loop: Op, bits: int) -> Expression:
        start, stop, step = (self._get_operand(Element.from_value(bound)) for bound in loop.control_operands)
        if not loop.get_flag("unsignedCmp"):
            return InductionVariable(bits, Scope.ELEMENT, start, stop, step)
        start, stop, step = (self._build_unsigned(bound, bits) for bound in (start, stop, step))
        return self._build_sum(bits, [(InductionVariable(bits + 1, Scope.ELEMENT, start, stop, step), 1)])

    def _find_increment(self, variable: Recurrence, update: Expression) -> Expression | None:
        """Return `update - variable`, if `update` is a sum in which `variable` has the factor 1."""
        expansions: dict[Expression, Counter[Expression]] = {}

        def expand_sums(node: Expression, depth: int) -> Counter[Expression]:
            """Return the factors of `node`, with the sums that contain `variable` flattened."""
            if node not in expansions:
                factors = Counter[Expression]()
                # A narrower sum wraps at a different modulus than the variable does.
                if isinstance(node, Sum) and node.bits >= variable.bits and depth < _MAX_UPDATE_DEPTH:
                    factors[self._build_constant(1)] = node.constant
                    for operand, scale in node.terms:
                        factors.update({key: scale * factor for key, factor in expand_sums(operand, depth + 1).items()})
                expansions[node] = factors if factors[variable] else Counter({node: 1})
            return expansions[node]

        factors = expand_sums(update, 0)
        return self._build_sum(variable.bits, factors.items()) if factors.pop(variable, 0) == 1 else None

    def _translate_result(self, op: Op, element: Element) -> Expression | None:
        operator, result_type = get_operator(op), element.value.type
        bits = result_type.element.bits
        if operator is Operator.SELECT or op.has_trait(Trait.IF):
            return self._translate_choice(op, element)
        match operator:
            case None:
                return None
            case Operator.CONSTANT:
                value, sign_bit = op.result.constant, 1 << bits - 1
                return None if value is None else self._build_constant((value + sign_bit) % (2 * sign_bit) - sign_bit)
            case Operator.MAKE_RANGE:
                start, dim = op.get_integer("start"), element.dims[0]
                if dim is None:
                    return self._build_constant(start)
                index = self._intern(TensorIndex, bits, Scope.ELEMENT, dim, result_type.element_count)
                return self._build_sum(bits, [(index, 1)], start) if start else index
            case Operator.PROGRAM_ID:
                return self._intern(ProgramId, bits, Scope.PROGRAM, op.get_integer("axis"))
            case Operator.PROGRAM_COUNT:
                return self._intern(ProgramCount, bits, Scope.LAUNCH, op.get_integer("axis"))
            case Operator.BITCAST if not (result_type.has_pointers and SourceOp(op).source.type.has_pointers):
                return None
        operands = [self._get_operand(operand) for operand in element.get_operands(op)]
        if operator.is_unsigned:
            operands = [self._build_unsigned(operand, op.operands[0].type.element.bits) for operand in operands]
        return self._translate_arithmetic(operator, operands, result_type)

    def _translate_arithmetic(
        self, operator: Operator, operands: Sequence[Expression], result_type: Type
    ) -> Expression | None:
        bits, scope = result_type.element.bits, max(operand.scope for operand in operands)
        left, right = operands[0], operands[-1]
        if isinstance(left, Constant) and operator in (Operator.MULTIPLY, Operator.AND):
            left, right = right, left
        constant = right.value if isinstance(right, Constant) else None
        # A shift by `bits` or more is poison.
        power_of_two = 1 << constant if constant is not None and 0 <= constant < bits else None
        match operator:
            case Operator.SIGN_EXTEND | Operator.ZERO_EXTEND | Operator.BITCAST:
                return left
            case Operator.TRUNCATE:
                return self._build_sum(bits, [(left, 1)])
            case Operator.ADD:
                return self._build_sum(bits, [(left, 1), (right, 1)])
            case Operator.SUBTRACT:
                return self._build_sum(bits, [(left, 1), (right, -1)])
            case Operator.ADD_POINTER:
                return self._build_sum(bits, [(left, 1), (right, result_type.pointee.itemsize)])
            case Operator.MULTIPLY if constant is not None:
                return self._build_sum(bits, [(left, constant)])
            case Operator.MULTIPLY:
                return self._intern(Product, bits, scope, left, right)
            case Operator.SHIFT_LEFT if power_of_two:
                return self._build_sum(bits, [(left, power_of_two)])
            case Operator.SHIFT_RIGHT | Operator.SHIFT_RIGHT_UNSIGNED if power_of_two:
                return self._intern(Quotient, bits, scope, left, self._build_constant(power_of_two), True)
            case Operator.AND if constant is not None and constant >= 0 and (constant + 1).bit_count() == 1:
                return self._intern(Remainder, bits, scope, left, self._build_constant(constant + 1), True)
            case Operator.DIVIDE | Operator.DIVIDE_UNSIGNED:
                return self._intern(Quotient, bits, scope, left, right, False)
            case Operator.REMAINDER | Operator.REMAINDER_UNSIGNED:
                return self._intern(Remainder, bits, scope, left, right, False)
            case Operator.MINIMUM | Operator.MINIMUM_UNSIGNED:
                return self._intern(Extremum, bits, scope, left, right, False)
            case Operator.MAXIMUM | Operator.MAXIMUM_UNSIGNED:
                return self._intern(Extremum, bits, scope, left, right, True)
        return None

    def _translate_choice(self, op: Op, element: Element) -> Choice:
        value, condition = element.value, Element.from_value(ConditionalOp(op).condition, element.dims)
        alternatives = []
        for source, is_true in zip(self._flow.get_sources(value), (True, False), strict=True):
            constraints = tuple(
                Constraint(self._get_operand(lesser), self._get_operand(greater), margin)
                for lesser, greater, margin in get_implied_inequalities(condition, is_true)
            )
            alternatives.append(Alternative(self._get_operand(Element.from_value(source, element.dims)), constraints))
        bits, is_pointer = value.type.element.bits, value.type.has_pointers
        return Choice(bits, self._get_scope(value), tuple(alternatives), is_pointer=is_pointer)

    def _intern[Node: Expression](self, node_class: type[Node], *fields: Any, is_pointer: bool = False) -> Node:
        """Return the one node with these fields. Triton duplicates index arithmetic for each layout that uses it."""
        key = (node_class, *fields)
        if key not in self._interned:
            self._interned[key] = node_class(*fields, is_pointer=is_pointer)
        node: Node = self._interned[key]
        return node

    def _build_constant(self, value: int) -> Constant:
        return self._intern(Constant, value.bit_length() + 1, Scope.LAUNCH, value)

    def _build_unsigned(self, operand: Expression, bits: int) -> Expression:
        if isinstance(operand, Constant):
            return self._build_constant(operand.value % (1 << bits))
        return self._intern(Unsigned, bits + 1, operand.scope, operand)

    def _build_sum(self, bits: int, terms: Iterable[tuple[Expression, int]], constant: int = 0) -> Sum:
        factors = Counter[Expression]()
        for operand, factor in terms:
            if isinstance(operand, Constant):
                constant += operand.value * factor
            else:
                factors[operand] += factor
        nonzero_terms = tuple(term for term in factors.items() if term[1])
        scope = max((operand.scope for operand, _ in nonzero_terms), default=Scope.LAUNCH)
        is_pointer = any(operand.is_pointer for operand in factors)
        return self._intern(Sum, bits, scope, constant, nonzero_terms, is_pointer=is_pointer)


def _is_interpreted(value_type: Type) -> bool:
    element_type = value_type.element
    is_scalar_or_tensor = value_type.kind in (Kind.INT, Kind.POINTER, Kind.TENSOR)
    return is_scalar_or_tensor and element_type.kind in (Kind.INT, Kind.POINTER) and element_type.bits >= _MIN_BITS


def _get_loop_node(index: Expression) -> InductionVariable:
    """Return the node of the loop whose index has the expression `index`."""
    if isinstance(index, Sum):  # An unsigned loop.
        index = index.terms[0][0]
    if isinstance(index, InductionVariable):
        return index
    return InductionVariable(index.bits, Scope.ELEMENT, index, index, index)  # An uninterpreted type: all is unknown.


_graphs = weakref.WeakKeyDictionary[Flow, ExpressionGraph]()


def get_expression_graph(flow: Flow) -> ExpressionGraph:
    """Return the graph of `flow.module`. It can translate new elements only while `flow` is referenced."""
    graph = _graphs.get(flow)
    return graph or _graphs.setdefault(flow, ExpressionGraph(weakref.proxy(flow)))
