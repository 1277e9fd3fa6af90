"""Compares GSan on random kernels with an oracle that searches the happens-before graph of all threads' accesses."""

import importlib.util
import itertools
import random
from typing import NamedTuple

import pytest
import torch

THREAD_COUNT, PROGRAM_COUNT, LOCATION_COUNT = 128, 3, 2


class Step(NamedTuple):
    program: int
    operation: str
    location: int  # The index of a row of `memory`, or of a flag.
    xor_mask: int = 0  # Thread t accesses element t ^ xor_mask.
    is_ordering: bool = True  # Whether a signal releases or a wait acquires. Otherwise it is relaxed.


def generate_steps(generator):
    """Return random steps. A program waits only for flags that earlier programs set, so the kernel terminates."""
    steps, flags = [], []
    active_programs = generator.sample(range(PROGRAM_COUNT), generator.randint(1, PROGRAM_COUNT))
    for program in range(PROGRAM_COUNT):
        if flags and generator.random() < 0.85:
            steps.append(Step(program, "wait", flags[-1], is_ordering=generator.random() < 0.9))
        for _ in range(generator.randint(1, 3) if program in active_programs else 0):
            operation = generator.choice(["load", "load", "store", "store", "atomic"])
            steps.append(
                Step(program, operation, generator.randrange(LOCATION_COUNT), generator.choice([0, 0, 1, 32, 64]))
            )
            if generator.random() < 0.4:
                steps.append(Step(program, "barrier", 0))
        flags.append(len(flags))
        position = len(steps) - (generator.random() < 0.15 and bool(steps) and steps[-1].program == program)
        steps.insert(position, Step(program, "signal", flags[-1], is_ordering=generator.random() < 0.9))
    return steps


def generate_source(steps):
    """Return the source of a kernel that has step n on line 7 + 2 * n.

    Each flag atomic is between two barriers, so the barriers that Triton inserts add no ordering.
    """
    lines = ["import triton", "import triton.language as tl", "@triton.jit", "def run_steps(memory, flags, sink):"]
    lines.append(f"    t, pid = tl.arange(0, {THREAD_COUNT}), tl.program_id(0)")
    for index, step in enumerate(steps):
        pointer = f"memory + {step.location * THREAD_COUNT} + (t ^ {step.xor_mask})"
        sem = {"wait": "acquire", "signal": "release"}.get(step.operation) if step.is_ordering else "relaxed"
        statement = {
            "load": f"tl.store(sink + {index * THREAD_COUNT} + t, tl.load({pointer}))",
            "store": f"tl.store({pointer}, {index * THREAD_COUNT} + t)",
            "atomic": f"tl.atomic_add({pointer}, 1, sem='relaxed')",
            "barrier": "tl.debug_barrier()",
            "signal": f"set_flag(flags + {step.location}, {sem!r})",
            "wait": f"wait_for_flag(flags + {step.location}, {sem!r})",
        }[step.operation]
        lines += [f"    if pid == {step.program}:", f"        {statement}"]
    lines += [
        "@triton.jit",
        "def set_flag(flag, SEM: tl.constexpr):",
        "    tl.debug_barrier()",
        "    tl.atomic_xchg(flag, 1, sem=SEM)",
        "    tl.debug_barrier()",
    ]
    lines += [
        "@triton.jit",
        "def wait_for_flag(flag, SEM: tl.constexpr):",
        "    tl.debug_barrier()",
        "    while tl.atomic_add(flag, 0, sem=SEM) == 0:",
        "        pass",
        "    tl.debug_barrier()",
    ]
    return "\n".join(lines) + "\n"


def find_races(steps):
    """Return the index pairs of the steps that have conflicting, unordered accesses."""
    successors = {(n, t): set() for n in range(len(steps)) for t in range(THREAD_COUNT)}
    for program in range(PROGRAM_COUNT):
        for before, after in itertools.pairwise(n for n, step in enumerate(steps) if step.program == program):
            is_barrier = not {steps[before].operation, steps[after].operation} <= {"load", "store", "atomic"}
            for t in range(THREAD_COUNT):
                successors[before, t] |= {(after, u) for u in (range(THREAD_COUNT) if is_barrier else [t])}
    for (a, signal), (b, wait) in itertools.product(enumerate(steps), repeat=2):
        if (
            (signal.operation, wait.operation, signal.location) == ("signal", "wait", wait.location)
            and signal.is_ordering
            and wait.is_ordering
        ):
            successors[a, 0].add((b, 0))
    reachable = {}
    for node in sorted(successors, reverse=True):
        reachable[node] = sum(1 << n * THREAD_COUNT + t for n, t in successors[node])
        for successor in successors[node]:
            reachable[node] |= reachable[successor]
    accesses = [(n, step) for n, step in enumerate(steps) if step.operation in ("load", "store", "atomic")]
    races = set()
    for (a, first), (b, second) in itertools.combinations(accesses, 2):
        if first.location == second.location and (first.operation != second.operation or first.operation == "store"):
            for t in range(THREAD_COUNT):
                u = t ^ first.xor_mask ^ second.xor_mask
                in_warp_order = first.program == second.program and first.operation == "load" and t // 32 == u // 32
                if not reachable[a, t] >> b * THREAD_COUNT + u & 1 and not in_warp_order:
                    races.add((a, b))
    return races


@pytest.mark.parametrize("seed", range(40))
def test_findings_match_the_oracle(backend, seed, tmp_path):
    steps = generate_steps(random.Random(seed))
    path = tmp_path / "generated.py"
    path.write_text(generate_source(steps))
    spec = importlib.util.spec_from_file_location(f"generated_{seed}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    memory, flags, sink = (backend.zeros(n * THREAD_COUNT, dtype=torch.int32) for n in (LOCATION_COUNT, 1, len(steps)))
    with backend.check() as report:
        module.run_steps[(PROGRAM_COUNT,)](memory, flags, sink)
    expected = find_races(steps)
    reported = {tuple(sorted((access.line - 7) // 2 for access in finding.accesses)) for finding in report.findings}

    def classify_races(pairs):
        return {(steps[a].location, steps[a].program == steps[b].program) for a, b in pairs}

    assert report.unchecked == []
    assert reported <= expected
    assert {location for location, _ in classify_races(reported)} == {
        location for location, _ in classify_races(expected)
    }


def test_generator_covers_every_outcome():
    outcomes = set()
    for steps in map(generate_steps, map(random.Random, range(40))):
        outcomes |= {steps[a].program == steps[b].program for a, b in find_races(steps)} or {"clean"}
    assert outcomes == {"clean", True, False}
