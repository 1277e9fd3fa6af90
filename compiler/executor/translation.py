"""Translates a module into Python source. Control flow ops become Python statements, and every other op one call."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tritonkit.compiler.analysis.dataflow import Flow, get_branch_senders
from tritonkit.compiler.analysis.memory_accesses import get_access
from tritonkit.compiler.analysis.spin_loops import SpinLoops
from tritonkit.compiler.analysis.synchronization import find_acquire_ops, is_polling_op
from tritonkit.compiler.executor import scheduler
from tritonkit.compiler.executor.ops import (  # noqa: F401  # Importing them registers their ops.
    amd,
    arithmetic,
    assembly,
    barriers,
    libdevice,
    memory,
    scaled,
    shared,
    tensor_core,
    tensors,
    tiles,
)
from tritonkit.compiler.executor.registry import CallKind, get_implementation, identity, no_op
from tritonkit.compiler.executor.values import to_bits, to_dtype
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, ForOp, MemoryOp, Trait, WarpSpecializeOp


def _may_poll(loop: Op) -> bool:
    return any(is_polling_op(op) or op.has_trait(Trait.CALL) for op in loop.walk())


def _can_yield(op: Op) -> bool:
    """Return whether `op` runs in a coroutine. An op in a combine region does not."""
    return all(outer.name in _CONTROL_FLOW or not outer.results for outer in op.iter_ancestors())


class _Translator:
    """Generates Python source that uses only numbered names, so no text from the kernel reaches `exec`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {"scheduler": scheduler, "to_bits": to_bits}
        self._depth = 0
        self._variable_ids: dict[object, int] = defaultdict(itertools.count().__next__)
        self._aliases: dict[Value, str] = {}
        self._acquire_ops = set(find_acquire_ops(module))
        loops = [op for op in module.top.walk() if op.has_trait(Trait.WHILE) and _may_poll(op)]
        self._spin_states: dict[Op, list[Value] | None] = {}
        self._polled_reads: set[Op] = set()
        if loops:
            spin_loops = SpinLoops(Flow(module))
            self._spin_states = {loop: spin_loops.get_state(loop) for loop in loops}
            self._polled_reads = {op for loop in loops for op in spin_loops.get_state_reads(loop)}

    def get_name(self, entity: Any) -> str:
        """Return the Python name of a value, block or op."""
        return self._aliases.get(entity) or f"v{self._variable_ids[entity]}"

    def format_names(self, values: Iterable[Value]) -> str:
        """Return the names of `values`, each followed by ", ", so that a single name also forms a tuple."""
        return "".join(f"{self.get_name(value)}, " for value in values)

    def bind_global(self, value: object) -> str:
        """Make `value` a global of the generated code, and return its name."""
        name = f"g{len(self.globals)}"
        self.globals[name] = value
        return name

    def emit_line(self, line: str) -> None:
        self.lines.append(" " * self._depth + line)

    @contextlib.contextmanager
    def emit_suite(self, header: str) -> Iterator[None]:
        """Emit the compound statement `header`, and indent the lines that are emitted inside the context."""
        self.emit_line(f"{header}:")
        self._depth += 1
        self.emit_line("pass")
        yield
        self._depth -= 1

    def emit_assignment(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        if targets:
            self.emit_line(f"{self.format_names(targets)} = {self.format_names(sources)}")

    def emit_function(self, region: list[Block], *, is_coroutine: bool, results: Sequence[Value] = ()) -> str:
        """Emit `region` as a function, and return its name.

        A coroutine takes the program as its first argument. `results` are variables of the enclosing function, to which
        the region's terminator assigns its operands.
        """
        name = self.get_name(region[0])
        with self.emit_suite(f"def {name}({'program, ' * is_coroutine}{self.format_names(region[0].args)})"):
            if results:
                self.emit_line(f"nonlocal {self.format_names(results)[:-2]}")
            if is_coroutine:
                self.emit_line("yield from ()")
            if len(region) == 1:
                self.emit_terminator(self.emit_block(region[0]), region, results)
                return name
            self.emit_line("block = 0")
            with self.emit_suite("while True"):
                for index, block in enumerate(region):
                    with self.emit_suite(f"if block == {index}"):
                        self.emit_terminator(self.emit_block(block), region, results)
        return name

    def emit_block(self, block: Block) -> Op:
        """Emit all ops of `block` except the terminator, and return the terminator."""
        # The yield for an acquire is deferred to the next access or region, so that ops inserted after it run first.
        pending_acquire = None
        for op in block.ops:
            if pending_acquire and (op.regions or op.has_trait(Trait.CALL) or get_access(op) or op is block.ops[-1]):
                pointer = self.get_name(MemoryOp(pending_acquire).pointer)
                self.emit_line(f"yield from scheduler.yield_after_acquire(program, {pointer})")
                pending_acquire = None
            if op is not block.ops[-1]:
                _CONTROL_FLOW.get(op.name, _Translator.emit_op)(self, op)
            if op in self._acquire_ops and _can_yield(op):
                pending_acquire = op
        return block.ops[-1]

    def emit_terminator(self, terminator: Op, region: list[Block], results: Sequence[Value]) -> None:
        if not terminator.successors:
            self.emit_assignment(results, terminator.operands)
            self.emit_line(f"return ({self.format_names(terminator.operands)})")
            return
        headers = (
            [f"if {self.get_name(ConditionalOp(terminator).condition)}", "else"]
            if len(terminator.successors) > 1
            else ["if True"]
        )
        for header, target, sender in zip(headers, terminator.successors, get_branch_senders(terminator), strict=True):
            with self.emit_suite(header):
                self.emit_assignment(target.args, sender.values)
                self.emit_line(f"block = {region.index(target)}")

    def emit_op(self, op: Op) -> None:
        factory, call_kind = get_implementation(op)
        function = factory(op)
        if function is identity and op.result not in self._variable_ids:
            self._aliases[op.result] = self.get_name(op.operands[0])
        elif function is no_op:
            self._aliases.update(dict.fromkeys(op.results, "None"))
        elif call_kind is CallKind.OPERANDS and not op.operands:
            self._aliases[op.result] = self.bind_global(function())
        else:
            regions = "".join(f"{self.emit_function(region, is_coroutine=False)}, " for region in op.regions)
            program = "" if call_kind is CallKind.OPERANDS else "program, "
            call = f"{self.bind_global(function)}({program}{regions}{self.format_names(op.operands)})"
            targets = f"{self.format_names(op.results)[:-2]} = " if op.results else ""
            if op in self._polled_reads:
                polled = MemoryOp(op).pointer
                pointer, itemsize = self.get_name(polled), polled.type.pointee.itemsize
                self.emit_line(f"program.machine.watch_addresses({pointer}, {itemsize})")
            self.emit_line(targets + "yield from " * (call_kind is CallKind.COROUTINE) + call)

    def emit_for(self, op: Op) -> None:
        index, *iter_args = op.get_body().args
        bounds = [self.get_name(bound) for bound in op.control_operands]
        bounds = [f"to_bits({bound})" for bound in bounds] if op.get_flag("unsignedCmp") else bounds
        self.emit_assignment(iter_args, ForOp(op).initial_values)
        index_type = self.bind_global(to_dtype(index.type).type)
        with self.emit_suite(f"for {self.get_name(index)} in map({index_type}, range({', '.join(bounds)}))"):
            self.emit_assignment(iter_args, self.emit_block(op.get_body()).operands)
        self.emit_assignment(op.results, iter_args)

    def emit_if(self, op: Op) -> None:
        condition = self.get_name(ConditionalOp(op).condition)
        for header, region in zip([f"if {condition}", "else"], op.regions, strict=True):
            if region:
                with self.emit_suite(header):
                    self.emit_assignment(op.results, self.emit_block(region[0]).operands)

    def emit_while(self, op: Op) -> None:
        iter_args = op.get_body(0).args
        state, detector = self._spin_states.get(op), self.get_name(op)
        self.emit_assignment(iter_args, op.operands)
        if state is not None:
            poll_op = self.bind_global(next(filter(is_polling_op, op.walk()), op))
            self.emit_line(f"{detector} = scheduler.SpinDetector(program, {poll_op}, {self.format_names(state)})")
        with self.emit_suite("while True"):
            condition, *forwarded = self.emit_block(op.get_body(0)).operands
            with self.emit_suite(f"if not {self.get_name(condition)}"):
                self.emit_assignment(op.results, forwarded)
                self.emit_line("break")
            self.emit_assignment(op.get_body(1).args, forwarded)
            self.emit_assignment(iter_args, self.emit_block(op.get_body(1)).operands)
            if op in self._spin_states:
                self.emit_line(
                    "yield []" if state is None else f"yield {detector}.get_waits({self.format_names(state)})"
                )

    def emit_call(self, op: Op) -> None:
        call = f"{self.get_name(self.module.get_callee(op).get_body())}(program, {self.format_names(op.operands)})"
        expression = f"yield from {call}" if _can_yield(op) else f"scheduler.run_to_completion({call})"
        self.emit_line(f"({self.format_names(op.results)}) = {expression}")

    def emit_warp_specialize(self, op: Op) -> None:
        for result in op.results:
            self.emit_line(f"{self.get_name(result)} = None")
        partitions = [f"{self.emit_function(op.regions[0], is_coroutine=True, results=op.results)}(program)"]
        for region in op.get_body(1).ops[0].regions:
            name = self.emit_function(region, is_coroutine=True)
            partitions.append(f"{name}(program, {self.format_names(WarpSpecializeOp(op).capturing_op.operands)})")
        self.emit_line(f"yield from scheduler.interleave_coroutines(program.machine, [{', '.join(partitions)}])")


_CONTROL_FLOW: dict[str, Callable[[_Translator, Op], None]] = {
    "scf.for": _Translator.emit_for,
    "scf.if": _Translator.emit_if,
    "scf.while": _Translator.emit_while,
    "tt.call": _Translator.emit_call,
    "ttg.warp_specialize": _Translator.emit_warp_specialize,
}


def translate_module(module: Module) -> Callable[..., scheduler.Coroutine]:
    """Return the kernel of `module` as a coroutine function that takes a `Program` and the kernel's arguments."""
    translator = _Translator(module)
    names = {
        function: translator.emit_function(function.regions[0], is_coroutine=True)
        for function in module.functions.values()
    }
    exec(compile("\n".join(translator.lines), "<tritonkit executor>", "exec"), translator.globals)
    kernel: Callable[..., scheduler.Coroutine] = translator.globals[names[module.kernel]]
    return kernel
