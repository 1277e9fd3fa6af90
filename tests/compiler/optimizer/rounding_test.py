"""The comparison of contraction, on instruction counts that are written out for each op."""

from collections import Counter, defaultdict

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.optimizer.labels import get_label
from tritonkit.compiler.optimizer.rounding import Arithmetic, find_rounding_sites
from tritonkit.tests.compiler.optimizer.offline import optimize_offline


@triton.jit
def add_products(x):
    a, b = tl.load(x + tl.arange(0, 64)), tl.load(x + 64 + tl.arange(0, 64))
    tl.store(x + tl.arange(0, 64), a * a + b * b)


# Each case has the instructions of the first product, the second product, the sum and the store, in both listings.
@pytest.mark.parametrize(
    ("plain", "variant", "expected"),
    [
        ("PRODUCT,PRODUCT,SUM,", "PRODUCT,PRODUCT,SUM,", True),
        (",PRODUCT,FMA,", ",PRODUCT,FMA,", True),
        (",PRODUCT,FMA,", "PRODUCT,PRODUCT,SUM,", False),
        (",PRODUCT,FMA,", "PRODUCT,,FMA,", False),
        ("PRODUCT,PRODUCT,FMA,", "PRODUCT,PRODUCT,FMA,", False),
        ("PRODUCT,PRODUCT,FMA SUM,", "PRODUCT,PRODUCT,FMA SUM,", False),
        ("PRODUCT,PRODUCT,SUM,", "PRODUCT,PRODUCT,SUM,FMA", False),
        (",PRODUCT,,", ",PRODUCT,,", False),
        ("PRODUCT,PRODUCT,SUM,FMA", "PRODUCT,PRODUCT,SUM FMA,", True),
        ("PRODUCT,PRODUCT,SUM SUM,FMA", "PRODUCT,PRODUCT,SUM FMA,SUM", False),
        ("PRODUCT,PRODUCT,SUM,", "PRODUCT,PRODUCT,SUM FMA,", False),
    ],
)
def test_a_sum_must_be_contracted_uniformly_and_with_the_same_product(plain, variant, expected):
    with optimize_offline("gfx942") as optimizer:
        launch = optimizer.capture_launch(lambda: add_products[(1,)](torch.ones(128)))
        module = optimizer.get_selector(launch).reference.ttir
    labels = [get_label(module, op) for op in module.top.walk() if op.name in ("arith.mulf", "arith.addf", "tt.store")]

    def parse_profile(text):
        counts = (Counter(Arithmetic[name] for name in names.split()) for names in text.split(","))
        return defaultdict(Counter, zip(labels, counts, strict=True))

    sites = find_rounding_sites(module)
    assert all(site.is_preserved(parse_profile(plain), parse_profile(variant)) for site in sites) == expected


@triton.jit
def add_to_quotient(x):
    tl.store(x, tl.load(x) / tl.load(x + 1) + tl.load(x + 2))


@pytest.mark.parametrize(
    ("plain", "variant", "expected"), [("FMA", "FMA", True), ("FMA", "SUM", False), ("PRODUCT", "PRODUCT", False)]
)
def test_a_scalar_sum_may_be_attributed_to_another_scalar_op(plain, variant, expected):
    with optimize_offline("sm_90") as optimizer:
        launch = optimizer.capture_launch(lambda: add_to_quotient[(1,)](torch.ones(3)))
        module = optimizer.get_selector(launch).reference.ttir
    (label,) = (get_label(module, op) for op in module.top.walk() if op.name == "arith.divf")
    profiles = [defaultdict(Counter, {label: Counter([Arithmetic[name]])}) for name in (plain, variant)]
    (site,) = (site for site in find_rounding_sites(module)[:-1] if site.op.name == "arith.addf")
    assert site.is_preserved(*profiles) == expected
