"""Small Python rules. They resolve no toolchain, so Bazel needs no rule set from the network.

The workspace is named after the package, so the runfiles root is the import root.
"""

load("//third_party:repositories.bzl", "TESTED_TRITONS", "TRITON_VERSIONS")

PyInfo = provider("What a target adds to the import path.", fields = ["imports"])

_TRITON = "//third_party:triton_version"

_LAUNCHER = """\
#!/usr/bin/env bash
set -eu
if [[ -d "$0.runfiles" ]]; then RUNFILES_DIR=$(cd "$0.runfiles" && pwd); fi
export RUNFILES_DIR PYTHONDONTWRITEBYTECODE=1 PYTHONSAFEPATH=1 PYTHONNOUSERSITE=1 PYTHONPATH="{path}"
if [[ -n "${{TEST_TMPDIR:-}}" ]]; then export HOME=$TEST_TMPDIR PYTHONHASHSEED=0; fi
unset PYTHONHOME
exec "$RUNFILES_DIR/{python}/root/bin/python3" {files} "$@"
"""

string_flag = rule(implementation = lambda ctx: [], build_setting = config.string(flag = True))

def _collect_runfiles(ctx, files, deps):
    return ctx.runfiles(files + ctx.files.data).merge_all([dep[DefaultInfo].default_runfiles for dep in deps + ctx.attr.data])

def _build_library(ctx):
    own = [ctx.label.workspace_name + "/" + directory for directory in ctx.attr.imports]
    return [
        DefaultInfo(files = depset(ctx.files.srcs), runfiles = _collect_runfiles(ctx, ctx.files.srcs, ctx.attr.deps)),
        PyInfo(imports = depset(own, transitive = [dep[PyInfo].imports for dep in ctx.attr.deps])),
    ]

def _build_executable(ctx):
    files = [ctx.file.main] + ctx.files.srcs
    imports = depset([""], transitive = [dep[PyInfo].imports for dep in ctx.attr.deps], order = "preorder")
    launcher = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(launcher, is_executable = True, content = _LAUNCHER.format(
        files = " ".join(['"$RUNFILES_DIR/%s/%s"' % (ctx.workspace_name, file.short_path) for file in files]),
        path = ":".join(["$RUNFILES_DIR/" + directory for directory in imports.to_list()]),
        python = ctx.attr._python.label.workspace_name,
    ))
    return [DefaultInfo(executable = launcher, runfiles = _collect_runfiles(ctx, files, ctx.attr.deps + [ctx.attr._python, ctx.attr._package]))]

_pin_triton = transition(
    implementation = lambda settings, attr: {_TRITON: attr.triton or settings[_TRITON]},
    inputs = [_TRITON],
    outputs = [_TRITON],
)

_COMMON = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(providers = [PyInfo]),
    "srcs": attr.label_list(allow_files = [".py"]),
}
_EXECUTABLE = _COMMON | {
    "main": attr.label(allow_single_file = [".py"], mandatory = True, doc = "It gets `srcs` as its first arguments."),
    "triton": attr.string(doc = "A locked release to use, whatever --triton says."),
    "_package": attr.label(default = "//:package"),
    "_python": attr.label(default = "//third_party:python"),
}

py_library = rule(implementation = _build_library, attrs = _COMMON | {"imports": attr.string_list()})
py_binary = rule(implementation = _build_executable, attrs = _EXECUTABLE, executable = True, cfg = _pin_triton)
_py_test = rule(implementation = _build_executable, attrs = _EXECUTABLE, test = True, cfg = _pin_triton)

def py_test(name, srcs, deps = [], data = [], tritons = TESTED_TRITONS, **kwargs):
    """A suite called `name`, which runs pytest once for each Triton release.

    Args:
      name: Of the suite. Its tests are `<name>_<release>`.
      srcs: The test files.
      deps: What they import.
      data: What they read.
      tritons: The releases. Each other locked one gets a test that runs only when it is named.
      **kwargs: For each test.
    """
    for version in TRITON_VERSIONS:
        _py_test(
            name = "%s_%s" % (name, version),
            main = "//tools/bazel:pytest_main.py",
            srcs = srcs,
            deps = deps + ["//tests:conftest"],
            data = data + ["//:pyproject.toml"],
            tags = [] if version in tritons else ["manual"],
            triton = version,
            **kwargs
        )
    native.test_suite(name = name, tests = ["%s_%s" % (name, version) for version in tritons])

def py_package(name, deps = [], data = [], **kwargs):
    """A library of every Python file in this directory and beneath it.

    Args:
      name: Of the library: the directory's name.
      deps: The packages that it imports.
      data: What it reads.
      **kwargs: For the library.
    """
    py_library(name = name, srcs = native.glob(["**/*.py"]), deps = deps, data = data, **kwargs)

def py_tests(deps, data = [], tritons_by_test = {}, name = "utilities"):
    """A `py_test` for each `*_test.py` in this directory, and a library of its other Python files.

    Args:
      deps: The packages that they import.
      data: What they read.
      tritons_by_test: The Triton releases of the tests that do not need the default ones.
      name: Of the library.
    """
    py_library(name = name, srcs = native.glob(["*.py"], exclude = ["*_test.py"], allow_empty = True), deps = deps, data = data)
    for source in native.glob(["*_test.py"]):
        test = source.removesuffix(".py")
        py_test(test, [source], [name], size = "large", tritons = tritons_by_test.get(test, TESTED_TRITONS))

def declare_triton_suites(name = "triton"):
    """For each locked release, a suite `<name>_<release>` of the tests above it, which runs only when it is named.

    Args:
      name: The start of each suite's name.
    """
    tests = [rule for rule in native.existing_rules().values() if rule["kind"] == "_py_test"]
    for version in TRITON_VERSIONS:
        native.test_suite(
            name = "%s_%s" % (name, version),
            tags = ["manual"],
            tests = [test["name"] for test in tests if test["triton"] == version],
        )
