"""Hooks compose, and can be removed in any order."""

import itertools
import os
import subprocess
import sys
import types

import pytest
import torch
import triton
import triton.language as tl

import tritonkit
from tritonkit.compiler.runtime.patching import (
    hook_function,
    patch_on_import,
    replace_attribute,
    set_environment_variable,
)


@pytest.mark.parametrize("exit_order", list(itertools.permutations("abc")), ids="".join)
def test_hooks_of_one_function_exit_in_any_order(exit_order):
    owner = types.SimpleNamespace(get_text=(original := lambda: ""))
    hooks = {name: hook_function(owner, "get_text", lambda call, name=name: call() + name) for name in "abc"}
    for hook in hooks.values():
        hook.__enter__()
    for name in exit_order:
        hooks.pop(name).__exit__(None, None, None)
        assert owner.get_text() == "".join(hooks)
    assert owner.get_text is original


def test_restoring_an_inherited_attribute_deletes_the_override():
    derived = type("Derived", (type("Base", (), {"value": 1}),), {})
    with replace_attribute(derived, "value", 2):
        assert derived.value == 2
    assert ("value" in vars(derived), derived.value) == (False, 1)


@pytest.mark.parametrize("first_to_exit", [0, 1])
def test_environment_variables_exit_in_any_order(first_to_exit):
    blocks = [set_environment_variable("TRITONKIT_TEST", value) for value in "ab"]
    for block in blocks:
        block.__enter__()
    blocks.pop(first_to_exit).__exit__(None, None, None)
    assert os.environ["TRITONKIT_TEST"] == "ba"[first_to_exit]
    blocks.pop().__exit__(None, None, None)
    assert "TRITONKIT_TEST" not in os.environ


def test_a_module_is_patched_when_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("imported_inside", "imported_after"):
        (tmp_path / f"{name}.py").write_text("value = 1")
        with patch_on_import(name, lambda module: replace_attribute(module, "value", 2)):
            assert name not in sys.modules
            assert name == "imported_after" or __import__(name).value == 2
        assert __import__(name).value == 1


@triton.jit
def copy_element(x, out, index):
    tl.store(out + index, tl.load(x))


@pytest.mark.parametrize(
    "open_outer", [tritonkit.optimize, lambda: tritonkit.check(quiet=True)], ids=["optimize", "check"]
)
def test_exiting_an_outer_context_keeps_the_inner_check_active(open_outer):
    (outer := open_outer()).__enter__()
    with tritonkit.check(quiet=True) as report:
        outer.__exit__(None, None, None)
        copy_element[(1,)](torch.empty(4, device="cuda"), torch.zeros(4, device="cuda"), 4)
    assert [finding.kind for finding in report.findings] == ["out-of-bounds", "uninitialized-read"]
    assert torch._C._len_torch_dispatch_stack() == 0


class TaggedTensor(torch.Tensor):
    pass


def test_a_tensor_subclass_is_constructed_as_without_a_check():
    def describe_instances():
        arguments = [[1.0, 2.0], torch.ones(2), torch.ones(2, requires_grad=True)]
        tensors = [*map(TaggedTensor, arguments), TaggedTensor(3).zero_(), torch.Tensor([1.0])]
        return [(type(each), each.tolist(), each.requires_grad, each._is_view()) for each in tensors]

    expected = describe_instances()
    with tritonkit.check(quiet=True):
        assert describe_instances() == expected
    assert describe_instances() == expected


def test_dynamo_is_first_imported_inside_a_check():
    script = "import tritonkit\nwith tritonkit.check(quiet=True):\n    import torch._dynamo"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
