"""Tests that a guarded cache returns what its function would, and that new values reuse an entry."""

import functools
import math
import operator
import random

import pytest

from tritonkit.compiler.analysis.integer.guarded_cache import GeneralCache, GuardedCache
from tritonkit.compiler.analysis.integer.tracing import attempt_proof, call_untraced
from tritonkit.compiler.compat import codegen

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    min,
    max,
    lambda a, b: a // b if b else -a,
    lambda a, b: a % b if b != 0 else abs(a),
    lambda a, b: sum(divmod(8 * a + 3, -4)) + sum(divmod(b, 3)),
    lambda a, b: (a >> 2) + (b << 3),
    lambda a, b: 2 << (a + b).bit_length() % 5,
    lambda a, b: (2 * a + 1) * (3 - 6 * b),
    lambda a, b: a if 3 * a <= 2 - 6 * b else b,
    lambda a, b: a if 2 * a + 1 == b or 4 * a > 6 else 1,
    lambda a, b: 1 if min(a * math.inf, 7) == 7 and b + math.inf > a else 0,
    lambda a, b: int(a) + b,
]


def get_cached(cache, function, inputs):
    return cache.find(inputs) or cache.add(inputs, function)


def build_random_function(generator):
    steps = [(generator.choice(OPERATIONS), generator.random(), generator.random()) for _ in range(6)]
    constants = [generator.randint(-9, 9) for _ in range(2)]

    def evaluate(inputs):
        values = [inputs[0], *inputs[1], *constants]
        for operation, left, right in steps:
            values.append(operation(values[int(left * len(values))], values[int(right * len(values))]))
        return values[-1] > values[-2], tuple(values)

    return evaluate


def test_random_functions_give_the_same_results_from_the_cache():
    generator, miss_count = random.Random(0), 0
    for _ in range(200):
        function, cache = build_random_function(generator), GuardedCache()
        for _ in range(50):
            inputs = generator.randint(-12, 12), (generator.randint(-12, 12), generator.randint(0, 2))
            assert get_cached(cache, function, inputs) == function(inputs)
        miss_count += cache.miss_count
    assert miss_count < 200 * 50 / 4


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.usefixtures("cache_directory")
def test_specialized_guards_give_the_same_results_as_the_function():
    generator = random.Random(1)
    for index in range(60):
        function, cache = build_random_function(generator), GuardedCache(has_general_cache=True)
        get_general = functools.partial(GeneralCache(str(index), lambda _: False).get, function=function)
        inputs = [5, 3, 1]
        for _ in range(60):
            inputs[generator.choice([0] * 8 + [1, 2])] = generator.randint(-12, 12)
            nested_inputs = inputs[0], tuple(inputs[1:])
            assert get_cached(cache, get_general, nested_inputs) == function(nested_inputs)


@pytest.mark.usefixtures("cache_directory")
@pytest.mark.parametrize("is_storable", [True, False])
def test_a_stored_guard_covers_new_inputs_in_a_new_cache(is_storable):
    def multiply(inputs):
        return call_untraced(bool, inputs[0]), (inputs[0] * inputs[1],)

    first, other = (GeneralCache(key, lambda _: is_storable) for key in ("product", "other"))
    first.get((2, 3), multiply)
    assert other.get((2, 3), lambda _: ("other", ())) == ("other", ())
    second = GeneralCache("product")
    assert second.get((4, 5), multiply) == (True, (20,))
    assert second.miss_count == (not is_storable)


@pytest.mark.usefixtures("cache_directory")
def test_installations_in_two_directories_share_stored_guards(monkeypatch):
    def get_sign(inputs):
        return inputs[0] > 0, ()

    GeneralCache("sign").get((1,), get_sign)
    monkeypatch.setattr(codegen, "_FILE_NAME", "other/codegen.py:<generated>")
    GeneralCache("sign").get((-1,), get_sign)
    cache = GeneralCache("sign")
    assert ([cache.get((value,), get_sign)[0] for value in (2, -2)], cache.miss_count) == ([True, False], 0)


@pytest.mark.usefixtures("cache_directory")
def test_a_damaged_file_or_an_unpicklable_result_costs_only_an_analysis(tmp_path):
    GeneralCache("key").get((1,), lambda _: ("stored", ()))
    (path,) = tmp_path.glob("*/general_guards.pickle")
    path.write_bytes(path.read_bytes()[:20])
    unpicklable = (value for value in ())
    assert GeneralCache("key").get((1,), lambda _: (unpicklable, ())) == (unpicklable, ())


@pytest.mark.usefixtures("cache_directory")
def test_a_failed_proof_is_repeated_only_if_its_last_comparison_changes():
    def prove(inputs):
        return attempt_proof(lambda size, stride: size > 0 and stride >= 64, *inputs), ()

    cache = GeneralCache("proof")
    assert [cache.get(inputs, prove)[0] for inputs in [(5, 1), (-9, 2), (5, 64), (7, 3)]] == [False, False, True, False]
    assert cache.miss_count == 2


def test_an_input_with_another_structure_misses():
    cache = GuardedCache()

    def multiply(inputs):
        return len(inputs[0] or ()), (math.prod(inputs[0] or ()),)

    for shape in [(2, 3), (4, 5), (4, 5, 6), (), None, (7,), (8, 9)]:
        assert get_cached(cache, multiply, (shape,)) == multiply((shape,))
    assert cache.miss_count == 6


def test_an_untraced_call_has_one_entry_for_each_result():
    cache = GuardedCache()

    def has_duplicates(*values):
        return len(set(values)) < len(values)

    for inputs in [(1, 2, 3), (6, 5, 4), (9, 7, 8), (1, 1, 2), (3, 4, 3), (0, 5, 2)]:
        result, _ = get_cached(cache, lambda values: (call_untraced(has_duplicates, *values), ()), inputs)
        assert result is has_duplicates(*inputs)
    assert cache.miss_count == 3


@pytest.mark.parametrize(
    ("sizes", "expected"), [([1, 2, 3, 20], [True, True, True, False]), ([1, 20, 3], [True, False, False])]
)
def test_a_failed_proof_covers_all_inputs(sizes, expected):
    cache = GuardedCache()

    def prove(inputs):
        return attempt_proof(lambda size: size < 10, *inputs), ()

    assert [get_cached(cache, prove, (size,))[0] for size in sizes] == expected
