"""The instrumentation pass: reads the clock at each point, and writes each warp's row when the warp exits."""

import functools

from tritonkit.compiler.analysis.partitions import get_partitions
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.ir.types import I64
from tritonkit.compiler.proton.device.buffer_layout import BufferFormat
from tritonkit.compiler.proton.device.sampling import add_plain_path
from tritonkit.compiler.proton.device.writer import TraceWriter
from tritonkit.compiler.proton.placement import MARKER
from tritonkit.compiler.proton.scopes import END_TIME_WORD, START_TIME_WORD, TAG_SHIFT, ScopeAnalysis, can_restart
from tritonkit.compiler.transforms.state_threading import State, StateThreader

_MAX_PENDING_READINGS = 8  # Each reading occupies two registers until it is flushed.


def _emit_tagged_reading(builder: Builder, clock: Value, tag: Value) -> Value:
    low_bits = builder.arith("andi", clock, (1 << TAG_SHIFT) - 1)
    return builder.arith("ori", low_bits, builder.arith("shli", builder.cast("arith.extui", tag, I64), TAG_SHIFT))


def _insert_flush_markers(markers: list[Op]) -> dict[Op, list[Op]]:
    """Insert the markers at which pending readings are appended as records, and map each to the `markers` it flushes.

    Appending needs a branch, so it is deferred to an op that already ends the basic block.
    """
    flushes, marker_set = {}, set(markers)
    for block in dict.fromkeys(marker.parent for marker in markers if marker.parent):
        pending: list[Op] = []
        for op in list(block.ops):
            if pending and (
                op.has_trait(Trait.LOOP, Trait.CALL, Trait.WARP_SPECIALIZE)
                or op is block.ops[-1]
                or (op in marker_set and len(pending) == _MAX_PENDING_READINGS)
            ):
                flushes[Builder(op).emit_op(MARKER)], pending = pending, []
            pending += [op] * (op in marker_set)
    return flushes


def _remove_markers(module: Module) -> None:
    for block in {op.parent for op in module.top.walk() if op.name == MARKER and op.parent}:
        block.ops = [op for op in block.ops if op.name != MARKER]


def instrument_module(module: Module, analysis: ScopeAnalysis, format: BufferFormat) -> None:
    """Instrument `module` in place. `analysis` must have been computed from this same module."""
    schema, plain = analysis.schema, clone_module(module)
    _remove_markers(plain)
    counter_words = {point.word for point in schema.points if point.is_repeated}
    writer = TraceWriter(module, format, sorted({*counter_words, *schema.total_words.values()}))
    threads = writer.threads
    # An anchor can be any op, even a loop that the state must pass through, so each point gets its own marker.
    markers = {Builder(anchor).emit_op(MARKER): point_index for anchor, point_index in analysis.anchors.items()}
    flushes = _insert_flush_markers(
        [marker for marker, point_index in markers.items() if schema.points[point_index].is_repeated]
    )
    readings: dict[Op, Value] = {}

    def emit_records(pending: list[Op], builder: Builder) -> list[Value]:
        return [
            _emit_tagged_reading(builder, readings[marker], builder.constant(markers[marker], I64))
            for marker in pending
        ]

    def update_state(marker: Op, state: State) -> State:
        builder = Builder(marker)
        if marker in flushes:
            return writer.append_records(
                builder, state, functools.partial(emit_records, flushes[marker]), len(flushes[marker])
            )
        point, readings[marker] = schema.points[markers[marker]], threads.read_cycle_counter(builder)
        if not point.is_repeated:
            return writer.add_to_summary(builder, state, point.word, readings[marker])
        for operation, scopes in (("subi", point.entered), ("addi", point.exited)):
            for scope in scopes:
                state = writer.add_to_summary(builder, state, schema.total_words[scope], readings[marker], operation)
        if point.word in counter_words:  # The points of a block share one execution counter.
            counter_words.remove(point.word)
            state = writer.add_to_summary(builder, state, point.word, builder.constant(1, I64))
        return state

    threader = StateThreader(module, [*markers, *flushes], update_state)
    for region in list(get_partitions(module)):
        entry, may_restart = region[0], can_restart(region[0], module)
        builder = Builder(next(op for op in entry.ops if op in markers))
        state = writer.emit_initial_state(builder, entry, has_records=not may_restart)
        if not may_restart:
            start_reading = _emit_tagged_reading(
                builder, threads.read_global_timer(builder), threads.emit_multiprocessor_id(builder)
            )
            state = writer.add_to_summary(builder, state, START_TIME_WORD, start_reading)
        for exit_op, exit_state in threader.thread_region(region, state):
            builder = Builder(exit_op)
            exit_state = (
                exit_state
                if may_restart
                else writer.add_to_summary(builder, exit_state, END_TIME_WORD, threads.read_global_timer(builder))
            )
            writer.emit_finalize(exit_op, entry, exit_state, may_restart=may_restart)
    _remove_markers(module)
    if format.skips_programs:
        add_plain_path(module, plain, writer.get_parameter("every_program"))
