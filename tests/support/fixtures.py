"""Fixtures that every test can use. They import Triton and torch only when used."""

import sys
import uuid

import pytest

_GUARDED_CACHE_MODULE = "tritonkit.compiler.analysis.integer.guarded_cache"


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="store golden IR instead of comparing with it")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture
def cpu():
    from tritonkit.tests.support.backends import Backend

    return Backend("cpu")


@pytest.fixture
def gpu():
    from tritonkit.tests.support.backends import Backend

    return Backend("cuda")


@pytest.fixture(autouse=True)
def isolate_stored_guards(request):
    """Gives a test that patches the product its own stored guards, because a patched limit is in no cache key."""
    if "monkeypatch" in request.fixturenames and (module := sys.modules.get(_GUARDED_CACHE_MODULE)):
        digest = uuid.uuid4().hex
        request.getfixturevalue("monkeypatch").setattr(module, "compute_source_digest", lambda: digest)


@pytest.fixture
def trace_all_inputs(monkeypatch):
    """Makes a launch's first guard treat all its integers as dynamic, as a later one does those that have changed."""
    from tritonkit.compiler.analysis.integer import guarded_cache

    monkeypatch.setattr(guarded_cache, "_find_dynamic_paths", lambda previous, leaves: set(leaves))


@pytest.fixture
def emulator(trace_all_inputs):
    from tritonkit.tests.support.backends import Backend
    from tritonkit.tests.support.emulated_gpu import EMULATED_GPU

    return Backend("cpu", EMULATED_GPU)


@pytest.fixture
def shipped(trace_all_inputs):
    """The CPU checker with the options that users get, under which a proof of disjointness removes the shadow."""
    from tritonkit.compiler.gsan.options import Options
    from tritonkit.tests.support.backends import Backend

    return Backend("cpu", options=Options())


_EXTRA_BACKENDS = {"faults": ["shipped", "emulator"], "gsan": ["emulator"]}  # By the test's directory.


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        extra = _EXTRA_BACKENDS.get(metafunc.definition.path.parent.name, [])
        metafunc.parametrize("backend", ["cpu", *extra, pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture
def backend(request):
    return request.getfixturevalue(request.param)
