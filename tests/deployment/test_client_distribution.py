"""The contents of monteq-client. `make smoke-client` also installs and runs it."""

import ast
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.support.doc_runner import ROOT

PROJECT_DIRECTORY = ROOT / "packaging/client"
SOURCE_PATHS = {
    path.relative_to(ROOT / "service").as_posix() for path in ROOT.glob("service/**/*.py")
}


def read_project(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]


def list_requirements(project):
    return sum(project["optional-dependencies"].values(), project["dependencies"])


def iter_imported_names(source):
    """Yield the dotted name of each import, including those inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_source_path(dotted_name):
    """Return the path, relative to service/, of the module that provides `dotted_name`."""
    stem = dotted_name.replace(".", "/")
    matches = SOURCE_PATHS & {f"{stem}.py", f"{stem}/__init__.py"}
    return matches.pop() if matches else find_source_path(dotted_name.rpartition(".")[0])


@pytest.fixture(scope="module")
def wheel_files(tmp_path_factory):
    """The wheel's files by path, built via the sdist."""
    output_directory = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", output_directory]
    subprocess.run([*command, PROJECT_DIRECTORY], check=True)
    [path] = output_directory.glob("monteq_client-*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}


def test_wheel_contains_unmodified_source_files(wheel_files):
    assert {"monteq/client/recorder.py", "monteq/client/gymnasium/training.py"} < wheel_files.keys()
    for path, content in wheel_files.items():
        assert content == (ROOT / "service" / path).read_bytes()


def test_wheel_imports_only_its_own_modules_and_declared_dependencies(wheel_files):
    required = {Requirement(line).name for line in read_project(PROJECT_DIRECTORY)["dependencies"]}
    optional = {"monteq/client/gymnasium/": "gymnasium", "monteq/formats/": "pyarrow"}
    optional["monteq/client/learner.py"] = "pyarrow"  # imported only after find_spec
    optional["monteq/client/policy_inputs.py"] = "pyarrow"  # for type annotations only
    optional["monteq/client/onnx_export.py"] = "onnx"
    for path, source in wheel_files.items():
        allowed = required | sys.stdlib_module_names | {"pydantic_core"}
        allowed |= {package for prefix, package in optional.items() if path.startswith(prefix)}
        for name in iter_imported_names(source):
            if (package := name.partition(".")[0]) == "monteq":
                assert find_source_path(name) in wheel_files, f"{path} imports {name}"
            else:
                assert package in allowed, f"{path} imports {name}"


def test_versions_match_the_full_distribution():
    client, full = read_project(PROJECT_DIRECTORY), read_project(ROOT)
    for field in "version", "requires-python":
        assert client[field] == full[field]
    assert set(list_requirements(client)) <= set(list_requirements(full))
    assert client["name"] not in {Requirement(line).name for line in list_requirements(full)}
