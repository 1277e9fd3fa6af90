"""A kernel sliced to its events, and the context that runs its programs on the host."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.kernel import Grid, Kernel
from tritonkit.compiler.consan.event_interpreter import ReplayState
from tritonkit.compiler.consan.event_lowering import add_events
from tritonkit.compiler.consan.program_classes import ProgramClassifier
from tritonkit.compiler.consan.regions import Region
from tritonkit.compiler.consan.slicing import Slice
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.executor.executor import Deadlock, convert_arguments, create_memory, run_programs
from tritonkit.compiler.executor.machine import BoundsFilter, Machine, Program
from tritonkit.compiler.executor.translation import translate_module
from tritonkit.compiler.findings.records import Kind
from tritonkit.compiler.happens_before.hazards import FatalHazardError, Hazard
from tritonkit.compiler.happens_before.vector_clock import PARTITIONS_PER_BLOCK
from tritonkit.compiler.ir.nodes import Module
from tritonkit.compiler.runtime.tensor_extents import find_overlapping_pairs, get_tensor_extent


class SlicedKernel:
    """The executable slice of a kernel. The constructor edits `module` in place.

    With `has_ordering`, `module` must come from `read_with_allocations`, and its buffer and barrier ops become events.
    """

    def __init__(self, kernel: Kernel, module: Module, *, has_ordering: bool = True) -> None:
        self.name, self.module = kernel.name, module
        self.buffers = add_events(kernel, module) if has_ordering else []
        self.slice = Slice(module)
        self.classifier = ProgramClassifier(self.slice)
        self.function = translate_module(module)
        parameters = enumerate(module.kernel.get_body().args)
        self.control_parameters = {
            index: parameter.type.kind for index, parameter in parameters if parameter in self.slice.live_values
        }
        self.has_raw_pointers = any(op.name == "tt.int_to_ptr" for op in module.top.walk())


def _require_disjoint(pairs: Iterable[tuple[int, int]], arguments: Sequence[Any]) -> None:
    """Raise `UnsupportedKernel` if the two tensor arguments of any of `pairs` overlap."""
    for pair in pairs:
        tensors = (get_base_tensor(arguments[argument_index]) for argument_index in pair)
        extents = {index: get_tensor_extent(tensor) for index, tensor in enumerate(tensors) if tensor is not None}
        if find_overlapping_pairs(extents):
            raise UnsupportedKernel(
                "its control flow depends on memory that it also writes, by TMA or through another argument"
            )


class ExecutionContext:
    """One launch's arguments, with a private copy of the memory that the sliced kernel reads."""

    def __init__(self, sliced_kernel: SlicedKernel, arguments: Sequence[Any], grid: Grid) -> None:
        self._sliced_kernel, self.argument_values = sliced_kernel, convert_arguments(sliced_kernel.module, arguments)
        _require_disjoint(sliced_kernel.slice.required_disjoint_pairs, arguments)
        reads_memory = sliced_kernel.classifier.reads_memory
        self.memory = create_memory(
            arguments if reads_memory else (),
            include_live_tensors=reads_memory and sliced_kernel.has_raw_pointers,
            is_private=True,
        )
        self._machine = Machine(grid, self.memory, BoundsFilter(self.memory))

    def run_single_program(self, program_id: Grid, program_index: int, tool_state: object) -> None:
        program = Program(self._machine, program_index, program_id, tool_state=tool_state)
        run_programs(
            self._sliced_kernel.name, self._machine, [self._sliced_kernel.function(program, *self.argument_values)]
        )

    def run_replays(self, replays: Sequence[ReplayState], program_ids: Sequence[Grid]) -> tuple[set[int], str]:
        """Run the programs `program_ids` concurrently, each with its state in `replays`.

        Return the indices of the programs that would hang or trap, and the reason why the replay stopped early, or "".
        """
        machine, function, failed_indices = self._machine, self._sliced_kernel.function, set[int]()

        def run_replay(program_index: int) -> Any:
            try:
                yield from function(
                    Program(machine, program_index, program_ids[program_index], tool_state=replays[program_index]),
                    *self.argument_values,
                )
            except FatalHazardError as fatal:
                replays[program_index].report_hazard(fatal.hazard)
                replays[program_index].blocked_waits.clear()
                failed_indices.add(program_index)
            else:
                for block in replays[program_index].blocks.values():
                    for barrier in block.barriers.values():
                        barrier.check_byte_count()

        try:
            run_programs(self._sliced_kernel.name, machine, map(run_replay, range(len(program_ids))))
        except Deadlock:
            blocked_indices = [program_index for program_index, replay in enumerate(replays) if replay.blocked_waits]
            for program_index in blocked_indices:
                replays[program_index].report_hazard(_build_deadlock_hazard(replays[program_index]))
            failed_indices.update(blocked_indices)
            return (
                failed_indices,
                "" if failed_indices else "its programs wait for each other through unmodeled synchronization",
            )
        except UnsupportedKernel as error:
            return failed_indices, str(error)
        return failed_indices, ""


def _build_deadlock_hazard(replay: ReplayState) -> Hazard:
    def describe_waits() -> Iterable[str]:
        for partition_id, (event, barrier, parity) in sorted(replay.blocked_waits.items()):
            assert isinstance(event.region, Region)
            name = f"{event.region.buffer.name}{list(event.region.stage_indices) or ''}"
            block, partition_index = divmod(partition_id, PARTITIONS_PER_BLOCK)
            waiter = f"partition {partition_index}" + f" of block {block}" * (len(replay.blocks) > 1)
            phase = barrier.describe_blocked_wait(replay.get_partition(partition_id), parity)
            yield f"{waiter} waits on {name} for {phase}"

    return Hazard(
        Kind.DEADLOCK,
        "; ".join(describe_waits()),
        tuple(event for _, (event, *_) in sorted(replay.blocked_waits.items())),
    )
