"""Under Bazel, a test has no network access and can import only its declared dependencies."""

import importlib.util
import os
import socket
import sys

import pytest

pytestmark = pytest.mark.skipif("TEST_SRCDIR" not in os.environ, reason="needs Bazel's sandbox")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="--config=cuda disables the namespaces to expose the GPU")
def test_only_the_loopback_interface_exists():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []


def test_undeclared_packages_are_absent():
    assert [name for name in ("numpy", "torch", "triton") if importlib.util.find_spec(name)] == []


def test_interpreter_is_the_hermetic_toolchain():
    assert sys.executable.startswith(os.environ["TEST_SRCDIR"])
