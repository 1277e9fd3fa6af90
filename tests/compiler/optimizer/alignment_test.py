"""Variants for the true alignment of the arguments are valid for their launches, and give identical bits."""

import functools
import random

import pytest
import torch
import triton
import triton.language as tl

import tritonkit
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.portable import normalize_amd_ops
from tritonkit.compiler.ir.printer import clone_module
from tritonkit.compiler.isa.costs import Costs, Instruction, Loop, Unit
from tritonkit.compiler.optimizer import kernel_optimizer, reference
from tritonkit.compiler.optimizer.cost_model import count_hot_instructions, get_rejection_reason
from tritonkit.compiler.optimizer.evaluation_order import restore_evaluation_order
from tritonkit.compiler.runtime.virtual_driver import VirtualDriver, use_virtual_driver
from tritonkit.tests.compiler.optimizer.offline import (
    IMMEDIATE,
    assert_bit_identical_on_gpu,
    assert_same_bytes,
    optimize_offline,
)
from tritonkit.tools.bench.workloads import masked

ONLY_ALIGNMENT = {"launch_facts": False, "interior_tiles": False}


@triton.jit
def process_rows(x, y, out, stride, n, KIND: tl.constexpr):
    i = tl.arange(0, 2048)
    offsets = tl.program_id(0) * stride + i
    value = tl.load(x + offsets, i < n, other=0.0).to(tl.float32)
    if KIND == "sum":
        value -= tl.sum(value)
    elif KIND == "scan":
        value = tl.cumsum(value, 0)
    elif KIND == "maximum":
        value -= tl.max(value, 0)
    elif KIND == "sum of squares":
        value *= tl.sum(value * value)
    elif KIND == "multiply-add":
        value = value * value + tl.load(y + offsets, i < n, other=0.0)
    elif KIND == "reload":
        tl.store(y + offsets, value, i < n)
        value = tl.load(y + offsets + 8, i + 8 < n, other=0.0)
    elif KIND == "atomic":
        tl.atomic_add(y + i, value, i < n)
    elif KIND == "lane":
        value += tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,r", [i], tl.int32, True, 1)
    elif KIND == "impure":
        value += tl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [i], tl.int32, False, 1)
    tl.store(out + offsets, value, i < n)


def make_launcher(kind, stride=1000, n=1000, offset=0, device="cpu", in_place=False):
    x, y, out = (torch.randn(3 * stride + offset, device=device)[offset:] for _ in range(3))
    return functools.partial(process_rows[(3,)], x, y, x if in_place else out, stride, n, kind, enable_fp_fusion=True)


def build_aligned_module(optimizer, launch):
    """Return the divisors of `launch`, and the TTGIR for them, or None if they widen no access."""
    state = optimizer.get_optimizer(launch, **ONLY_ALIGNMENT)
    arguments = launch.kernel.signature.flatten_arguments(launch.args)
    divisors = state.analysis.minimize_divisors(state.analysis.read_divisors(arguments)) if state.analysis else ()
    if not divisors:
        return divisors, None
    may_alias = state.may_alias(arguments)
    return divisors, state.unaligned.reference.build_aligned_module(divisors, may_alias=may_alias)


def get_operand_layouts(kernel, module, name):
    types = [op.operands[0].type for op in module.top.walk() if op.name == name]
    return list(kernel.compute_layouts(module, types).values())


@pytest.mark.parametrize(("target", "kind"), [("gfx942", "sum"), ("sm_90", "scan"), ("sm_90", "multiply-add")])
def test_random_launches_satisfy_their_divisors_and_give_identical_bytes(target, kind):
    generator, distinct_divisors = random.Random(kind), set()
    sizes = [size for size in range(900, 1100, 2) if size % 16] + [1001]
    with optimize_offline(target) as optimizer:
        for _ in range(10):
            n, stride = sorted(generator.choices(sizes, k=2))
            launch = optimizer.capture_launch(make_launcher(kind, stride, n, offset=generator.choice([0, 0, 2])))
            divisors, module = build_aligned_module(optimizer, launch)
            values = [*(tensor.data_ptr() for tensor in launch.args[:3]), stride, n]
            assert all(values[index] % divisor == 0 for index, divisor in divisors)
            if module:
                assert_same_bytes(launch, normalize_amd_ops(module))
                distinct_divisors.add(divisors)
    assert len(distinct_divisors) >= 2


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
def test_random_matmuls_give_identical_bytes(target):
    generator = random.Random(0)
    with optimize_offline(target) as optimizer:
        for _ in range(4):
            m, n, k = generator.choices([size for size in range(34, 140, 2) if size % 16], k=3)
            x, y, out = (torch.randn(shape).half() for shape in [(m, k), (k, n), (m, n)])
            kernel = masked.masked_matmul[(triton.cdiv(m, 64) * triton.cdiv(n, 32),)]
            launch = optimizer.capture_launch(functools.partial(kernel, x, y, out, m, n, k, k, n, n, 64, 32, 32, 2))
            assert_same_bytes(launch, normalize_amd_ops(build_aligned_module(optimizer, launch)[1]))


def test_divisors_are_minimal_and_odd_sizes_have_none():
    with optimize_offline("gfx942") as optimizer:
        launches = [optimizer.capture_launch(make_launcher("sum", *sizes)) for sizes in [(1000, 1000), (1002, 1000)]]
        assert [build_aligned_module(optimizer, launch)[0] for launch in launches] == [
            ((3, 4), (4, 4)),
            ((3, 2), (4, 2)),
        ]
        assert build_aligned_module(optimizer, optimizer.capture_launch(make_launcher("sum", 1001, 1000)))[0] == ()


@pytest.mark.parametrize(
    ("kind", "name", "keeps_layout"),
    [("sum", "tt.reduce", True), ("scan", "tt.scan", True), ("maximum", "tt.reduce", False)],
)
def test_only_order_dependent_reductions_keep_their_layout(kind, name, keeps_layout):
    with optimize_offline("sm_90") as optimizer:
        launch = optimizer.capture_launch(make_launcher(kind))
        modules = launch.kernel.module, build_aligned_module(optimizer, launch)[1]
    plain, aligned = (get_operand_layouts(launch.kernel, module, name) for module in modules)
    assert (plain == aligned) == keeps_layout
    assert [
        get_operand_layouts(launch.kernel, each, "tt.load")[0].get_contiguous_registers()[1] for each in modules
    ] == [1, 4]


def test_a_dot_with_other_operand_layouts_is_rejected():
    x = torch.ones(40, 40).half()
    with optimize_offline("gfx950") as optimizer:
        launch = optimizer.capture_launch(lambda: masked.masked_matmul[(1,)](x, x, x, *[40] * 6, 64, 32, 32, 2))
        plain = optimizer.get_optimizer(launch).unaligned.reference.ttgir
    restore_evaluation_order(module := clone_module(plain), plain)
    module.aliases["#mma"] = module.aliases["#mma"].replace("isTransposed = true", "isTransposed = false")
    with pytest.raises(UnsupportedKernel, match="another order"):
        restore_evaluation_order(module, plain)


def test_a_product_that_stays_contracted_is_accepted():
    with optimize_offline("sm_90") as optimizer:
        launch = optimizer.capture_launch(make_launcher("multiply-add"))
        variant = optimizer.get_optimizer(launch, **ONLY_ALIGNMENT).select_variant(launch)
    assert variant.divisors and any(instruction.name == "FFMA" for instruction in variant.costs.instructions)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_change_of_contraction_is_rejected(target, monkeypatch):
    monkeypatch.setattr(reference, "restore_reduced_products", lambda *_: None)
    with optimize_offline(target) as optimizer:
        changed = optimizer.capture_launch(make_launcher("sum of squares"))
        compiled = reference.compile_module(changed.kernel, build_aligned_module(optimizer, changed)[1])
        state = optimizer.get_optimizer(changed, **ONLY_ALIGNMENT)
        assert "may be rounded differently" in state.unaligned.reference.find_rounding_change(compiled)
        assert state.select_variant(changed).compiled is changed.kernel.compiled


@pytest.mark.parametrize(("kind", "reason"), [("atomic", "atomic"), ("lane", "assembly"), ("impure", "assembly")])
def test_a_thread_dependent_kernel_keeps_its_layouts(kind, reason):
    with optimize_offline("sm_90") as optimizer:
        launch = optimizer.capture_launch(make_launcher(kind))
        variant = optimizer.get_optimizer(launch, **ONLY_ALIGNMENT).select_variant(launch)
    assert not variant.is_variant and reason in variant.rejections[0]


@pytest.mark.parametrize(
    ("kind", "in_place", "expected"),
    [
        ("multiply-add", False, "load load store"),
        ("multiply-add", True, "load load barrier store"),
        ("reload", False, "load store barrier load store"),
    ],
)
def test_accesses_that_may_conflict_are_separated_by_barriers(kind, in_place, expected):
    with optimize_offline("sm_90") as optimizer:
        module = build_aligned_module(optimizer, optimizer.capture_launch(make_launcher(kind, in_place=in_place)))[1]
    ops = [op for op in module.top.walk() if op.has_trait(Trait.LOAD, Trait.STORE, Trait.BARRIER)]
    assert " ".join(op.name.partition(".")[2] for op in ops) == expected


def test_the_alias_guard_compares_only_written_storages():
    x, y = torch.ones(6000), torch.ones(3000)
    with optimize_offline("sm_90") as optimizer:
        may_alias = optimizer.get_optimizer(optimizer.capture_launch(make_launcher("multiply-add"))).may_alias
    assert not may_alias([x, x, y])
    assert may_alias([x, y, x[3000:]]) and may_alias([y, x, torch.from_numpy(x.numpy()[8:])])
    assert may_alias([x, x, y.data_ptr()])


def test_at_the_alignment_limit_a_launch_gets_only_a_valid_variant(monkeypatch):
    monkeypatch.setattr(kernel_optimizer, "MAX_ALIGNMENTS", 1)
    with optimize_offline("sm_90") as optimizer:
        launchers = [make_launcher("copy", 1002), make_launcher("copy"), make_launcher("copy", in_place=True)]
        launches = list(map(optimizer.capture_launch, [*launchers, make_launcher("copy", 1001)]))
        first, wider, aliased, odd = map(
            optimizer.get_optimizer(launches[0], **ONLY_ALIGNMENT).select_variant, launches
        )
    assert first.divisors == ((3, 2), (4, 2)) and wider is first
    assert not aliased.is_variant and aliased.rejections == ("the kernel has reached the limit of 1 alignments",)
    assert not odd.is_variant and not odd.rejections


def test_optimize_launches_the_aligned_variant(monkeypatch):
    hashes = []
    monkeypatch.setattr(VirtualDriver, "launcher_cls", lambda _, __, metadata: lambda *_: hashes.append(metadata.hash))
    with use_virtual_driver(TARGETS["gfx950"]):
        for true_alignment in (False, True):
            with tritonkit.optimize(true_alignment=true_alignment, **ONLY_ALIGNMENT, **IMMEDIATE):
                plain = make_launcher("copy")()
    assert [each == plain.metadata.hash for each in hashes] == [True, False]


def make_loop_costs(load_name, load_count, other_count, occupancy=4):
    body = (Instruction(load_name, Unit.GLOBAL, None),) * load_count + (
        Instruction("FADD", Unit.VECTOR, None),
    ) * other_count
    return Costs(0, 0, 0, 0, 0, occupancy, body, (Loop(None, 1, body),))


def test_loops_are_compared_for_equal_numbers_of_elements():
    plain, unrolled = make_loop_costs("LDG.E.U16", 8, 12), make_loop_costs("LDG.E.128", 4, 48, occupancy=1)
    assert count_hot_instructions(unrolled, plain) == 13
    assert get_rejection_reason(plain, unrolled, has_new_layouts=True) is None
    assert "occupancy" in get_rejection_reason(plain, make_loop_costs("LDG.E", 4, 4, occupancy=1), has_new_layouts=True)
    assert "loops would grow" in get_rejection_reason(plain, make_loop_costs("LDG.E.64", 1, 12), has_new_layouts=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["copy", "sum", "scan", "maximum", "sum of squares", "multiply-add", "lane"])
def test_rows_are_bit_identical_on_gpu(kind):
    for arguments in [{}, {"stride": 1002, "offset": 2}, {"in_place": True}]:
        launcher = make_launcher(kind, device="cuda", **arguments)
        assert_bit_identical_on_gpu(launcher, launcher.args[2])
