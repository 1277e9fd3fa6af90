"""The output formats of a profile, each tested with the program that users open it with."""

import dataclasses
import html.parser
import json
import os
import shutil
import subprocess
import sys

import pytest

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.performance.hardware import get_nominal_hardware
from tritonkit.compiler.performance.report import PerformanceReport, Skipped
from tritonkit.compiler.proton.trace import Trace
from tritonkit.tests.compiler.performance.analysis import summarize_launches
from tritonkit.tests.compiler.proton.offline import load_profile
from tritonkit.tools.bench.workloads.problems import PROBLEMS

MARKUP = "</script><img src=x onerror=\"document.title='injected'\"><!--"


def make_trace(*kernels, skipped=()):
    return Trace(lambda: PerformanceReport(get_nominal_hardware(TARGETS["sm_90"]), [], skipped), lambda: list(kernels))


def test_table_lists_scopes_notes_and_skipped_kernels():
    lines = make_trace(load_profile("delays_dropped"), skipped=[Skipped("other", "why")]).table().splitlines()
    cells = next(line for line in lines if "long" in line).split()
    assert (cells[:3], cells[4]) == ([".", ".", "long"], "16")
    assert cells[3].startswith("delays.py:")
    assert "24 of 48 records did not fit the timeline. The totals include them." in lines
    assert lines[-1] == "not profiled: other: why"


def test_trace_events_nest_on_named_tracks(tmp_path):
    kernel = load_profile("specialized")
    make_trace(kernel).save(tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    named_tracks = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    stacks = {track: [] for track in named_tracks}
    slices = [event for event in events if event["ph"] == "X"]
    for event in slices:
        stack, start = stacks[event["pid"], event["tid"]], round(event["ts"] * 1e3)
        while stack and stack[-1] <= start:
            stack.pop()
        stack.append(start + round(event["dur"] * 1e3))
        assert stack == sorted(stack, reverse=True)
    assert (len(slices), len(named_tracks)) == (len(kernel.timeline), 4 * 9)


def test_proton_viewer_reads_the_hatchet_file(tmp_path):
    pytest.importorskip("hatchet", reason="needs llnl-hatchet")
    kernel = load_profile("delays")
    make_trace(kernel).save(tmp_path)
    command = [sys.executable, "-m", "triton.profiler.viewer", "-m", "cycles,time/ns", tmp_path / "profile.hatchet"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for name in ("long", "outer"):
        assert f"{kernel.scope(name).cycles:.3f}" in next(line for line in lines if name in line)


class PageParser(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.setdefault(self.tags[-1][0] if self.tags else "", []).append(data)


needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


def load_page(tmp_path):
    """Return the rendered page, 1,280 pixels wide. Its last `data` element has the width that it overflows by."""
    with (tmp_path / "profile.html").open("a") as file:
        file.write(
            "<script>const {scrollWidth, clientWidth} = document.documentElement;"
            "appendElement(main, 'data', {}, String(scrollWidth - clientWidth));</script>"
        )
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update".split()
    flags += [f"--user-data-dir={tmp_path / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--window-size=1280,800", "--dump-dom", (tmp_path / "profile.html").as_uri()]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    return PageParser(
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=120, env=environment).stdout
    )


@needs_browser
def test_page_opens_on_the_summary_and_fits_1280_pixels(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text(f"# {MARKUP}{'x' * 300}\n" * 200)
    summary = summarize_launches(PROBLEMS["matmul_ptr"]("cpu", 512).launch)
    lines = [dataclasses.replace(line, file=str(source)) for line in summary.lines]
    advice = [dataclasses.replace(summary.advice[0], message=f"`{MARKUP}`")]
    summary = dataclasses.replace(summary, kernel=MARKUP * 3, lines=lines, advice=advice)
    Trace(lambda: PerformanceReport(get_nominal_hardware(TARGETS["sm_90"]), [summary])).save(tmp_path)
    page = load_page(tmp_path)
    tags = [tag for tag, _ in page.tags]
    assert (page.texts["h3"][:2], tags.count("circle"), "img" in tags) == (["Roofline", "First advice"], 1, False)
    assert (page.texts["code"], page.texts["data"][0].strip()) == ([MARKUP] * 2, "0")
    assert {"requests", "sectors", "wavefronts"} <= set(page.texts["th"])


@needs_browser
def test_page_renders_in_a_browser_and_escapes_markup(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text(f"# {MARKUP}\n" * 40)
    kernel = load_profile("delays")
    scopes = [dataclasses.replace(scope, name=scope.name + MARKUP, file=str(source)) for scope in kernel.scopes]
    make_trace(dataclasses.replace(kernel, name=MARKUP, scopes=scopes), skipped=[Skipped(MARKUP, "why")]).save(tmp_path)
    page = load_page(tmp_path)
    assert page.texts["title"][0] == "tritonkit profile"
    assert not [tag for tag, attributes in page.tags if tag == "img" or {"src", "href"} & set(attributes)]
    assert page.texts["h2"][0].startswith(MARKUP)
    assert f"# {MARKUP}" in page.texts["td"]
    assert any(text.startswith(f"long{MARKUP} 7") for text in page.texts["span"])
    assert len(page.texts["option"]) == 3
    assert [text[:9] for text in page.texts["output"]] == ["0.00 to 1"] * 2  # All SMs, and one.
    assert any(text.startswith("Not profiled") for text in page.texts["p"])


def test_saving_to_an_unwritable_directory_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TritonkitError, match="choose another output directory"):
        make_trace().save(tmp_path / "file/directory")
