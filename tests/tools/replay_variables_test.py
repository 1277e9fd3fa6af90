"""`tritonkit replay --print`."""

import inspect
import runpy

import pytest
import torch
import triton
import triton.language as tl

import tritonkit
from tritonkit.tools.cli.commands import main


@triton.jit
def double_and_increment(v):
    values = v * 2  # double
    return values + 1


@triton.jit
def sum_strided(x, out, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    pointers = x + i
    peak = tl.full([], 1.0, tl.float32)
    for step in range(count):  # noqa: B007
        values = tl.load(pointers)  # load
        new_peak = tl.maximum(peak, tl.max(values))  # maximum
        peak = new_peak
        total += double_and_increment(values)
        pointers += 4
    result = tl.sum(total)
    _unused, _position = tl.max(total, 0, return_indices=True)  # unused
    _first, _second = count + 1, i * 2  # pair
    if result > 25:
        result = -result  # negate
    if result < 0:
        peak = result
    tl.store(out + 2 + tl.program_id(0), peak)  # store peak
    tl.store(out + tl.program_id(0), result)  # store


def find_line(marker):
    with open(inspect.getfile(find_line)) as file:
        return next(str(number) for number, text in enumerate(file, 1) if text.endswith(f"  # {marker}\n"))


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    with tritonkit.check(save=(directory := tmp_path_factory.mktemp("saved")), quiet=True):
        sum_strided[(2,)](torch.arange(7.0, device="cuda"), torch.zeros(4, device="cuda"), 2, 2)
    return str(next(directory.iterdir()))


def test_each_iteration_of_the_faulty_program_is_printed(saved_path, capsys):
    assert (
        main(["replay", saved_path, "--print", "pointers,values,total,count,BLOCK", "--line", find_line("load")]) == 66
    )
    header = f"program (1, 0, 0) after line {find_line('load')}, execution"
    assert capsys.readouterr().out.splitlines() == [
        *(f"{header} 1:", "  pointers = x + [2, 3]", "  values = [2., 3.]", "  total = [0., 0.]"),
        *("  count = 2", "  BLOCK = 2"),
        *(f"{header} 2:", "  pointers = x + [6, 7]", "  values = [6., 0.]", "  total = [5., 7.]"),
        *("  count = 2", "  BLOCK = 2"),
    ]


@pytest.mark.parametrize(
    ("name", "marker", "program", "expected"),
    [
        ("values", "double", "0", ["[0., 2.]", "[ 8., 10.]"]),
        ("v", "double", "0", ["[0., 1.]", "[4., 5.]"]),
        ("_unused", "unused", "0", ["14."]),
        ("_position", "unused", "0", ["1"]),
        ("_first", "pair", "1", ["3"]),
        ("_second", "pair", "1", ["[4, 6]"]),
        ("peak", "maximum", "1", ["1.", "3."]),
        ("new_peak", "maximum", "1", ["3.", "6."]),
        ("peak", "store peak", "0", ["5."]),
        ("peak", "store peak", "1", ["-26."]),
        ("step", "load", "0", ["0", "1"]),
        ("result", "store", "0", ["24."]),
        ("result", "store", "1,0", ["-26."]),
    ],
)
def test_called_functions_and_branches(saved_path, capsys, name, marker, program, expected):
    line = f"replay_variables_test.py:{find_line(marker)}"
    main(["replay", saved_path, "--print", name, "--line", line, "--program", program])
    assert capsys.readouterr().out.splitlines()[1::2] == [f"  {name} = {value}" for value in expected]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--print", "missing", "--line", find_line("load")], "_unused, count, i, new_peak, out,"),
        (["--print", "i", "--line", "1"], "no compiled code at"),
        (["--print", "i", "--line", find_line("load"), "--program", "2"], "outside the grid (2, 1, 1)"),
        (["--print", "i"], "needs both"),
        (["--print", "i", "--line", "first"], "expected a line number"),
    ],
)
def test_an_invalid_request_is_rejected(saved_path, capsys, flags, message):
    assert main(["replay", saved_path, *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_saved_launch_names_its_own_file_after_a_cache_hit_from_another(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    source = "import triton, triton.language as tl\n@triton.jit\n"
    source += "def fill(x):\n    i = tl.arange(0, 8)\n    tl.store(x + i, 1)\n"
    for name in ("first", "second"):
        (path := tmp_path / f"{name}.py").write_text(source)
        with tritonkit.check(save=tmp_path / name, quiet=True):
            runpy.run_path(str(path))["fill"][(1,)](torch.zeros(4, device="cuda"))
    assert main(["replay", str(tmp_path / "second" / "fill-1.npz"), "--print", "i", "--line", "second.py:5"]) == 66
    errors = capsys.readouterr().err
    assert ("second.py:5" in errors, "first.py" in errors) == (True, False)
