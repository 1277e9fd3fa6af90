"""Runs the GPU's race prefilter in the executor, on the sync logs that the CPU backend produces."""

from unittest import mock

import pytest
import torch

from tritonkit.compiler.gsan import diagnostics
from tritonkit.compiler.gsan.gpu import race_prefilter
from tritonkit.tests.faults.synchronization_test import (
    add_under_lock,
    create_flags,
    pass_through_flag_chain,
    sum_in_last_program,
)


@pytest.mark.parametrize(
    ("launch", "is_proved"),
    [
        (lambda cpu: add_under_lock[(150,)](cpu.zeros(512), create_flags(cpu, 2), ""), True),
        (lambda cpu: add_under_lock[(150,)](cpu.zeros(512), create_flags(cpu, 2), "relaxed unlock"), False),
        (lambda cpu: add_under_lock[(150,)](cpu.zeros(512), create_flags(cpu, 2), "two locks"), False),
        (lambda cpu: add_under_lock[(150,)](cpu.zeros(512), create_flags(cpu, 2), "early"), False),
        (
            lambda cpu: sum_in_last_program[(9,)](
                cpu.zeros(9, 256), cpu.zeros(512), create_flags(cpu), cpu.zeros(1), "kept"
            ),
            True,
        ),
        (
            lambda cpu: pass_through_flag_chain[(9,)](
                create_flags(cpu, 256), create_flags(cpu, 9), create_flags(cpu, 256), ""
            ),
            False,
        ),  # Ordered transitively.
    ],
)
def test_only_directly_ordered_accesses_are_proved_race_free(cpu, launch, is_proved):
    with mock.patch.object(diagnostics, "find_unordered_pairs", return_value=[]) as find_pairs, cpu.check():
        launch(cpu)
    records = torch.from_numpy(find_pairs.call_args.args[0])
    sizes = race_prefilter.BUCKET_COUNT, len(records), 1
    heads, next_rows, inconclusive_flag = (cpu.zeros(size, dtype=torch.int64) for size in sizes)
    arguments = records, heads, next_rows, cpu.tensor([len(records)])
    with cpu.check_clean():
        race_prefilter.index_records[(2,)](*arguments)
        race_prefilter.check_ordering[(2,)](*arguments, inconclusive_flag)
    assert inconclusive_flag.item() == (not is_proved)
