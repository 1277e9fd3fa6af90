"""Tests that checkouts share test results through a remote cache, and that an edit reruns only what depends on it."""

import argparse
import contextlib
import json
import os
import shutil
import socket
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from tritonkit.tests.integration.checkout import copy_checkout

_RAN, _CACHED = "ran", "remote cache"
_DEFAULT_TARGETS = ["//tests/patches:triton_3.9.0", "//tests/compiler/compat:triton_3.9.0"]
"""The first use the file that is edited by default, and the second do not."""


@contextlib.contextmanager
def serve_cache(directory: Path) -> Iterator[str]:
    """Start nginx as an empty cache on loopback, with its files in `directory`, and yield its URL."""
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not nginx or "http_dav_module" not in subprocess.run([nginx, "-V"], capture_output=True, text=True).stderr:
        sys.exit("remote_cache: this needs nginx with WebDAV: run `apt-get install nginx-light`, or pass --cache")
    with socket.create_server(("127.0.0.1", 0)) as port_socket:
        host, port = port_socket.getsockname()
    template = string.Template(Path(__file__).with_name("nginx.conf").read_text())
    (directory / "nginx.conf").write_text(template.safe_substitute(port=port))
    with subprocess.Popen([nginx, "-p", directory, "-e", "stderr", "-c", "nginx.conf"]) as server:
        try:
            while not (directory / "nginx.pid").exists():  # It is written once the port is bound.
                if server.poll() is not None:
                    sys.exit("remote_cache: nginx did not start")
                time.sleep(0.05)
            yield f"http://{host}:{port}"
        finally:
            server.terminate()


@dataclass(frozen=True)
class Checkout:
    path: Path

    def run_bazel(self, *arguments: str) -> str:
        command = ["./bazelw", f"--output_base={self.path}.output", "--nohome_rc", *arguments]
        result = subprocess.run(command, cwd=self.path, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{result.stdout}{result.stderr}remote_cache: `bazel {arguments[0]}` failed")
        return result.stdout

    def run_tests(self, targets: Sequence[str], options: Sequence[str]) -> dict[str, str]:
        """Run `targets`, and return a map from each test's label to the source of its result: `_RAN` or `_CACHED`."""
        event_log = self.path.with_suffix(".events")
        self.run_bazel(
            "test", "--config=remote-cache", *options, f"--build_event_json_file={event_log}", "--", *targets
        )
        sources = {}
        for event in map(json.loads, event_log.read_text().splitlines()):
            if result := event.get("testResult"):
                is_remote = result["executionInfo"].get("cachedRemotely")
                sources[event["id"]["testResult"]["label"]] = _CACHED if is_remote else _RAN
        return sources

    def find_dependent_tests(self, file: str, tests: Sequence[str]) -> set[str]:
        # `query` would follow every branch of a select, and fetch every stack.
        query = (
            f"rdeps(set({' '.join(tests)}), filter('^//{_build_label_pattern(file)}$', deps(set({' '.join(tests)}))))"
        )
        return {line.split()[0] for line in self.run_bazel("cquery", query).splitlines()} & set(tests)


def _build_label_pattern(file: str) -> str:
    """Return a regular expression for the label of `file`, whichever directory is its package."""
    return ":?" + file.replace(".", "[.]").replace("/", "[/:]")


@contextlib.contextmanager
def create_checkout(path: Path) -> Iterator[Checkout]:
    checkout = Checkout(copy_checkout(path))
    try:
        yield checkout
    finally:
        checkout.run_bazel("clean", "--expunge")  # This stops its server too.


def verify_cache_sharing(directory: Path, cache_url: str, targets: Sequence[str], edited_file: str) -> bool:
    # The variable is part of each test's key, so that entries from an earlier run cannot produce cache hits.
    options = [f"--remote_cache={cache_url}", f"--test_env=RUN_ID={directory.name}"]
    print("Fetching and testing in the first checkout", flush=True)
    with create_checkout(directory / "first") as checkout:
        first = checkout.run_tests(targets, options)
    print("Fetching and testing in a second, at another path with an empty output base", flush=True)
    with create_checkout(directory / "another/path/second") as checkout:
        second = checkout.run_tests(targets, options)
        print(f"Testing there again after an edit of {edited_file}", flush=True)
        with open(checkout.path / edited_file, "a") as file:
            file.write("# An edit.\n")
        checkout.run_bazel("clean")
        third, dependents = (
            checkout.run_tests(targets, options),
            checkout.find_dependent_tests(edited_file, list(first)),
        )

    rows = [(test, first[test], second[test], "yes" * (test in dependents), third[test]) for test in sorted(first)]
    print("", tabulate(rows, ["test", "first", "second", "uses the file", "after the edit"]), "", sep="\n")
    checks = {
        f"The first checkout ran all {len(first)} tests": set(first.values()) == {_RAN},
        "The second took every result from the cache": second == dict.fromkeys(first, _CACHED),
        f"The edit reran exactly the {len(dependents)} that use the file": dependents
        == {test for test in third if third[test] == _RAN},
    }
    for description, has_passed in checks.items():
        print(f"{description}: {'yes' if has_passed else 'NO'}")
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="remote_cache", description=__doc__)
    add_argument = parser.add_argument
    add_argument("targets", metavar="TARGET", nargs="*", default=_DEFAULT_TARGETS, help="default: %(default)s")
    add_argument("--edit", metavar="FILE", default="compiler/amd/predicates.py", help="default: %(default)s")
    add_argument("--cache", metavar="URL", help="a cache to use instead of starting nginx")
    options = parser.parse_args()
    edited_file = os.path.normpath(options.edit)
    if edited_file.startswith(("/", "..")) or not Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], edited_file).is_file():
        parser.error(f"--edit takes a file's path from the root of the checkout, and {options.edit!r} is not one")
    with tempfile.TemporaryDirectory(prefix="tritonkit") as name, contextlib.ExitStack() as stack:
        cache_url = options.cache or stack.enter_context(serve_cache(Path(name)))
        return 0 if verify_cache_sharing(Path(name), cache_url, options.targets, edited_file) else 1


if __name__ == "__main__":
    sys.exit(main())
