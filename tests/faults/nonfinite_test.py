"""NaN origins and float overflows."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonkit
from tritonkit.tests.faults.harness import assert_named_fault, find_marked_lines

INF, NAN = float("inf"), float("nan")


def get_message(report):
    (finding,) = report.findings
    return finding.message


@triton.jit
def sigmoid(x, out, copy, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    values = tl.load(x + i)
    if FAULT:
        exponential = tl.exp(values)  # ratio
        result = exponential / (1 + exponential)  # ratio
    else:
        result = 1 / (1 + tl.exp(-values))
    tl.store(out + i, result)  # ratio
    tl.store(copy + i, result)


@pytest.mark.parametrize("fault", ["", "ratio"])
def test_one_origin_gives_one_finding_with_its_operands(backend, fault):
    x = backend.tensor([-120.0, 1.0] * 31 + [0.0, 120.0])
    with backend.check() as report:
        sigmoid[(1,)](x, backend.zeros(64), backend.zeros(64), bool(fault))
    assert_named_fault(report, fault, "nan-origin", sigmoid)
    if fault:
        assert get_message(report) == "exp(120) is inf, then inf / inf is NaN, and that reaches the store to out"


def test_value_checks_can_be_turned_off():
    with tritonkit.check(quiet=True, check_values=False, predict_overflow=False) as report:
        sigmoid[(1,)](torch.full((64,), 120.0, device="cuda"), *torch.zeros(2, 64, device="cuda"), True)
    assert (report.findings, report.launches) == ([], 1)


@triton.jit
def divide(numerator, denominator):
    return numerator / denominator  # division


@triton.jit
def normalize_rows(x, out, row_count):
    rows, columns = tl.arange(0, 8)[:, None], tl.arange(0, 64)[None, :]
    tile = tl.load(x + rows * 64 + columns, rows < row_count, other=0.0)
    normalized = divide(tile, tl.sum(tile, 1)[:, None])
    tl.store(out + rows + columns * 8, normalized, rows < row_count)  # division


@pytest.mark.parametrize("fault", ["", "division"])
def test_nan_in_masked_rows_is_discarded_after_a_layout_change(backend, fault):
    x = backend.zeros(5, 64) + 1
    x[3] = not fault
    with backend.check() as report:
        normalize_rows[(1,)](x, backend.zeros(64, 8), 5)
    assert_named_fault(report, fault, "nan-origin", normalize_rows, divide)


@triton.jit
def attend(q, k, v, out, length, BLOCK: tl.constexpr):
    i, d = tl.arange(0, BLOCK), tl.arange(0, 16)
    queries = tl.load(q + i[:, None] * 16 + d[None, :])
    maximum, total = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, 16], tl.float32)
    for start in range(0, 2 * BLOCK, BLOCK):
        keys = tl.load(k + (start + i[None, :]) * 16 + d[:, None])
        scores = tl.where(start + i[None, :] < length, tl.dot(queries, keys) * 0.25, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp(scores - new_maximum[:, None])  # empty
        scale = tl.exp(maximum - new_maximum)
        total, maximum = total * scale + tl.sum(weights, 1), new_maximum
        values = tl.load(v + (start + i[:, None]) * 16 + d[None, :])  # stale
        result = tl.dot(weights.to(tl.float16), values, result * scale[:, None])  # stale
    tl.store(out + i[:, None] * 16 + d[None, :], result / total[:, None])  # empty, stale


@pytest.mark.parametrize("fault", ["", "empty", "stale"])
def test_online_softmax(backend, fault):
    q, k, v = (backend.randn(32, 16, dtype=torch.float16) for _ in range(3))
    v[30] = NAN if fault == "stale" else 1
    with backend.check() as report:
        attend[(1,)](q, k, v, backend.zeros(16, 16), 0 if fault == "empty" else 10, 16)
    assert_named_fault(report, fault, "nan-origin", attend)
    assert fault != "empty" or get_message(report).startswith("-inf - -inf is NaN")


def test_a_large_tile_in_a_loop_with_a_dot_is_traced_through_its_row_statistics(emulator):
    q, k, v = (emulator.randn(128, 16, dtype=torch.float16) for _ in range(3))
    with emulator.check() as report:
        attend[(1,)](q, k, v, emulator.zeros(64, 16), 0, 64)
    assert get_message(report).startswith("-inf - -inf is NaN")


@triton.jit
def maximize_inverses(x, out, count, IS_MASKED: tl.constexpr):
    columns = tl.arange(0, 64)[None, :]
    offsets = tl.arange(0, 64)[:, None] * 64 + columns
    maxima = tl.full([64, 64], float("-inf"), tl.float32)
    for step in range(count):
        tile = tl.load(x + step * 4096 + offsets)
        inverses = 1 / tl.dot(tile, tile)  # fault
        if IS_MASKED:
            inverses = tl.where(columns < 50, inverses, float("-inf"))
        maxima = tl.maximum(maxima, inverses)
    tl.store(out + offsets, maxima * 2)  # fault


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("fault", ["", "fault"])
def test_an_infinite_constant_does_not_hide_an_infinity_from_a_loop_with_a_dot(backend, is_masked, fault):
    x = backend.zeros(2, 64, 64, dtype=torch.float16) + 1
    x[1, 3] = not fault
    with backend.check() as report:
        maximize_inverses[(1,)](x, backend.zeros(64, 64), 2, is_masked)
    assert_named_fault(report, fault, "nan-origin", maximize_inverses)


@triton.jit
def maximize_rows(x, out, count, scale, OPERATION: tl.constexpr):
    rows, columns = tl.arange(0, 64), tl.arange(0, 64)[None, :]
    maxima = tl.full([64], float("-inf"), tl.float32)
    for step in range(count):
        tile = tl.load(x + step * 4096 + rows[:, None] * 64 + columns)
        if OPERATION == "dot":
            scores = tl.dot(tile * scale.to(tl.float16), tile, out_dtype=tl.float16)  # dot
        elif OPERATION == "division":
            scores = tl.where(rows[:, None] > columns, -tl.dot(tile, tile) / scale, float("-inf"))  # division
        else:
            scores = tl.where(rows[:, None] > columns, tl.dot(tile, tile) * scale, float("-inf"))  # product
        maxima = tl.maximum(maxima, tl.max(scores, 1))
    tl.store(out + rows, maxima)  # dot, division, product


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize(
    ("operation", "faulty_scale", "kind"),
    [("division", 0.0, "nan-origin"), ("product", 1e38, "nan-origin"), ("dot", 2000.0, "float-overflow")],
)
def test_an_infinite_constant_does_not_hide_an_infinite_row_maximum(backend, operation, faulty_scale, kind, is_faulty):
    x, scale = backend.zeros(2, 64, 64, dtype=torch.float16) + 1, faulty_scale if is_faulty else 1.0
    with backend.check() as report:
        maximize_rows[(1,)](x, backend.zeros(64), 2, scale, operation)
    assert_named_fault(report, operation * is_faulty, kind, maximize_rows)


@triton.jit
def scale_and_clamp(x, out, FACTOR: tl.constexpr):
    i = tl.arange(0, 64)
    products = tl.load(x + i) * 300  # fault
    tl.store(out + i, tl.minimum(products * FACTOR, 1000.0))  # fault


@pytest.mark.parametrize(("factor", "fault"), [(2.0, ""), (0.001, "fault")])
def test_a_clamp_hides_an_overflow_only_after_it_is_scaled_down(backend, factor, fault):
    with backend.check() as report:
        scale_and_clamp[(1,)](backend.zeros(64, dtype=torch.float16) + 300, backend.zeros(64), factor)
    assert_named_fault(report, fault, "float-overflow", scale_and_clamp)


@triton.jit
def average(cache, out, length, FAULT: tl.constexpr):
    slots, columns = tl.arange(0, 16)[:, None], tl.arange(0, 32)
    entries = tl.load(cache + slots * 32 + columns[None, :])  # product
    if not FAULT:
        entries = tl.where(slots < length, entries, 0.0)
    weighted = tl.where(slots < length, 1.0 / length, 0.0) * entries  # product
    tl.store(out + columns, tl.sum(weighted, 0))  # product


@pytest.mark.parametrize("fault", ["", "product"])
def test_a_loaded_nan_survives_a_multiplication_by_zero(backend, fault):
    cache = backend.randn(16, 32)
    cache[11:] = NAN
    with backend.check() as report:
        average[(1,)](cache, backend.zeros(32), 11, bool(fault))
    assert_named_fault(report, fault, "nan-origin", average)


@triton.jit
def scale_and_mask(x, out, count):
    i = tl.arange(0, 256)
    values = tl.load(x + i) * 0.5
    tl.store(out + i, tl.where(i < count, values, float("-inf")))
    tl.store(out + 256 + i, tl.where(i < count, 1.0, float("nan")))
    tl.store(out + 512, tl.sum(values))


def test_constants_and_infinite_inputs_are_not_reported(backend):
    x = backend.randn(256)
    x[3] = -INF
    with backend.check_clean():
        scale_and_mask[(1,)](x, backend.zeros(513), 100)


@triton.jit
def double(x, out):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(x + i) * 2)


def test_a_nan_input_is_named_once(backend):
    x, y = backend.randn(64), backend.zeros(64, dtype=torch.bfloat16)
    x[5] = NAN
    with backend.check() as report:
        double[(1,)](x, y)
        double[(1,)](y, x)
    assert [(finding.kind, finding.accesses[0].argument) for finding in report.findings] == [("nan-input", "x")]
    assert [launch.number for launch in report.findings[0].launches] == [1]


def test_the_consumers_of_a_reported_nan_are_not_reported(backend):
    y = backend.zeros(64)
    with backend.check() as report:
        sigmoid[(1,)](backend.zeros(64) + 120, y, backend.zeros(64), True)
        double[(1,)](y, backend.zeros(64))
    assert [finding.kind for finding in report.findings] == ["nan-origin"]


@triton.jit
def gate_rows(x, y, out):
    i = tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :]
    gates = 1 / (1 + tl.sum(tl.exp(tl.load(x + i)), 1))
    values = tl.load(y + i)  # input
    tl.store(out + tl.arange(0, 8), tl.sum(gates[:, None] + tl.sqrt(values), 1))  # root, input


@pytest.mark.parametrize(
    ("fault", "kind", "value"), [("", "", 1), ("root", "nan-origin", -1), ("input", "nan-input", NAN)]
)
def test_an_absorbed_infinity_is_not_blamed_for_a_later_nan(backend, fault, kind, value):
    y = backend.zeros(8, 32)
    y[5, 9] = value
    with backend.check() as report:
        gate_rows[(1,)](backend.zeros(8, 32) + 200, y, backend.zeros(8))
    assert_named_fault(report, fault, kind, gate_rows)


@triton.jit
def scale_maxima(x, out, count):
    for row in range(count):
        scaled = tl.load(x + row * 32 + tl.arange(0, 32)) * 1e30  # fault
        tl.store(out + row, tl.max(tl.max(scaled, 0) * 2 + tl.arange(0, 4), 0))  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_an_infinite_input_does_not_hide_a_later_overflow(backend, fault):
    x = backend.zeros(2, 32)
    x[0], x[1, 7] = -INF, 1e30 if fault else 1
    with backend.check() as report:
        scale_maxima[(1,)](x, backend.zeros(2), 2)
    assert_named_fault(report, fault, "nan-origin", scale_maxima)


@triton.jit
def accumulate(x, out, count, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    total = tl.zeros([64], tl.float16 if FAULT == "accumulator" else tl.float32)
    for row in range(count):
        total += tl.load(x + row * 64 + i)  # accumulator
    values = tl.load(x + i)
    if FAULT == "square":
        square = values * values  # square
        total *= tl.rsqrt(tl.sum(square.to(tl.float32)))  # square
    elif FAULT == "norm":
        total /= 1 + tl.max(values * values)  # norm
    elif FAULT == "argmax":
        total += tl.argmax(values * values, 0)  # argmax
    elif FAULT == "narrowing":
        total = total.to(tl.float16).to(tl.float32)  # narrowing
    elif FAULT == "sum":
        total += tl.sum(values, dtype=tl.float16)  # sum
    elif FAULT == "":
        total += tl.where(i < count - 4, values * values, 0.0) + total.to(tl.float8e4nv).to(tl.float32)
    tl.atomic_add(out + i, total.to(tl.float32))  # accumulator, narrowing, sum


@pytest.mark.parametrize("fault", ["", "accumulator", "square", "norm", "argmax", "narrowing", "sum"])
def test_float16_overflow(backend, fault):
    with backend.check() as report:
        accumulate[(1,)](backend.zeros(4, 64, dtype=torch.float16) + 20000, backend.zeros(64), 4, fault)
    assert_named_fault(report, fault, "float-overflow", accumulate)
    subject = {"accumulator": "60000 + 20000", "sum": "the reduction", "narrowing": "the conversion of 80000"}
    assert not fault or get_message(report).startswith(f"{subject.get(fault, '20000 * 20000')} overflows float16")


@triton.jit
def sum_squares(x, out):
    values = tl.load(x + tl.arange(0, 4096)).to(tl.float32)  # input
    tl.store(out, tl.sum(values * values))  # sum, input


@pytest.mark.parametrize(
    ("fault", "kind", "value"), [("", "", INF), ("sum", "nan-origin", 1e30), ("input", "nan-input", NAN)]
)
def test_large_tiles_of_squares_are_part_of_their_sum(backend, fault, kind, value):
    x = backend.randn(4096, dtype=torch.bfloat16)
    x[77] = value
    with backend.check() as report:
        sum_squares[(1,)](x, backend.zeros(1))
    assert_named_fault(report, fault, kind, sum_squares)


@triton.jit
def multiply_tiles(x, out, TYPE: tl.constexpr):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(x + offsets)
    product = tl.dot(tile, tile, out_dtype=TYPE)  # fault
    tl.store(out + offsets, product)  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_dot_overflows_its_accumulator(backend, fault):
    x = backend.zeros(64, 64, dtype=torch.float16) + 100
    with backend.check() as report:
        multiply_tiles[(1,)](x, backend.zeros(64, 64), tl.float16 if fault else tl.float32)
    assert_named_fault(report, fault, "float-overflow", multiply_tiles)


@triton.jit
def update_state(keys, state, count):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.load(state + offsets)
    for _ in range(count):
        total += tl.dot(tl.load(keys + offsets), total.to(tl.float16))  # fault
    tl.store(state + offsets, total)  # fault


@pytest.mark.parametrize(("count", "fault"), [(2, ""), (3, "fault")])
def test_a_loaded_state_overflows_when_it_is_narrowed_for_a_dot(backend, count, fault):
    with backend.check() as report:
        update_state[(1,)](backend.zeros(64, 64, dtype=torch.float16) + 8, backend.zeros(64, 64) + 1, count)
    assert_named_fault(report, fault, "float-overflow", update_state)


@triton.jit
def invert_tile(source, target):
    inverse = 1 / source.load([0, 0])  # fault
    target.store([0, 0], inverse)  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_tma_store_is_tested_where_it_is_not_clipped(backend, fault):
    x = backend.zeros(10, 32) + 1
    x[9, 31] = not fault
    descriptors = [TensorDescriptor.from_tensor(tensor, [16, 32]) for tensor in (x, backend.zeros(10, 32))]
    with backend.check() as report:
        invert_tile[(1,)](*descriptors)
    assert_named_fault(report, fault, "nan-origin", invert_tile)


@triton.jit
def take_root(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.sqrt(tl.load(x + i).to(tl.float64 if BLOCK == 256 else tl.float32)))  # fault


@pytest.mark.parametrize(
    ("dtype", "block"),
    [(torch.float64, 256), (torch.bfloat16, 4096), (torch.float8_e4m3fn, 1024), (torch.float8_e5m2, 16)],
)
def test_operands_of_every_width_are_recorded(backend, dtype, block):
    x = backend.zeros(block) + 4
    x[-3] = -2.5
    with backend.check() as report:
        take_root[(1,)](x.to(dtype), backend.zeros(block, dtype=dtype), block)
    assert get_message(report).startswith("sqrt(-2.5) is NaN")
    assert {access.line for access in report.findings[0].accesses} == find_marked_lines(take_root)


@triton.jit
def add_atomically(out, value):
    tl.atomic_add(out + tl.arange(0, 32), value)  # fault


@pytest.mark.parametrize(("program_count", "fault"), [(3, ""), (4, "fault")])
def test_atomics_overflow_a_sum_in_memory(backend, program_count, fault):
    with backend.check() as report:
        add_atomically[(program_count,)](backend.zeros(32, dtype=torch.float16), 20000.0)
    assert_named_fault(report, fault, "float-overflow", add_atomically)


def test_the_sum_of_a_suppressed_atomic_is_not_loaded(backend):
    with backend.check() as report:
        add_atomically[(1,)](backend.zeros(2, dtype=torch.float16), 1.0)
    assert [finding.kind for finding in report.findings] == ["out-of-bounds"]


@triton.jit
def sum_reciprocals(x, out, count):
    i = tl.arange(0, 16)
    tl.store(out, tl.sum(0.0 * (1 / tl.load(x + i, i < count)), 0))


@pytest.mark.parametrize(
    ("size", "count", "error_kinds", "expected"),
    [
        (12, 16, (), ["out-of-bounds"]),
        (12, 12, (), ["undefined-value"]),
        (12, 12, ("nan-origin",), ["nan-origin", "undefined-value"]),
    ],
)
def test_a_nan_from_the_zeros_of_a_faulty_load_is_not_a_second_finding(backend, size, count, error_kinds, expected):
    with backend.check(error_kinds=error_kinds) as report:
        for _ in range(2):
            sum_reciprocals[(1,)](backend.randn(size), backend.zeros(1), count)
    assert [finding.kind for finding in report.findings] == expected


@triton.jit
def flip_reciprocals(x, out):
    i = tl.arange(0, 4)
    reciprocals = 1 / tl.load(x + i)  # fault
    tl.store(out + i, tl.flip(reciprocals, 0))  # fault


@pytest.mark.parametrize(("divisor", "fault"), [(1.0, ""), (0.0, "fault")])
def test_an_infinity_is_followed_through_its_bits(backend, divisor, fault):
    with backend.check() as report:
        flip_reciprocals[(1,)](backend.tensor([2.0, divisor, 3.0, 4.0]), backend.zeros(4))
    assert_named_fault(report, fault, "nan-origin", flip_reciprocals)


@triton.jit
def quantize_squares(x, out, scale):
    values = tl.load(x + tl.arange(0, 16))
    squares = (values * values).to(tl.float32)  # fault
    tl.store(out + tl.arange(0, 16), (squares * scale).to(tl.float8e4nv))  # fault


@pytest.mark.parametrize(("value", "fault"), [(250, ""), (260, "fault")])
def test_a_conversion_to_fp8_hides_an_overflow_that_was_scaled_down(backend, value, fault):
    with backend.check() as report:
        quantize_squares[(1,)](backend.zeros(16).half() + value, backend.zeros(16, dtype=torch.float8_e4m3fn), 1e-3)
    assert_named_fault(report, fault, "float-overflow", quantize_squares)


@triton.jit
def invert_squares(x, out, count, limit):
    i = tl.arange(0, 16)
    values = tl.load(x + i)
    squares = values * values  # divisor, comparison
    tl.store(out + i, 1 / squares, i < count)  # divisor
    is_large = tl.sqrt(squares.to(tl.float32)) > limit  # comparison
    tl.store(out + 16 + i, is_large.to(tl.float32), i >= 12)


@pytest.mark.parametrize(("index", "fault"), [(10, ""), (3, "divisor"), (14, "comparison")])
def test_a_hidden_overflow_counts_only_in_an_element_that_is_used(backend, index, fault):
    x = backend.zeros(16).half() + 2
    x[index] = 300
    with backend.check() as report:
        invert_squares[(1,)](x, backend.zeros(32), 8, 1000.0)
    assert_named_fault(report, fault, "float-overflow", invert_squares)
