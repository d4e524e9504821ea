"""Installs monteq-client alone in new environments, and trains through it: `make smoke-client`.

It downloads the dependencies, so its name keeps it out of `make test`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.doc_runner import ROOT
from tests.support.processes import build_environment

MAX_INSTALLED_BYTES = 100_000_000
NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON", "python3.15")
SCRIPT = Path(__file__).with_name("train_with_client.py")


def build_archive(kind, directory):
    command = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", directory]
    subprocess.run([*command, ROOT / "packaging/client"], check=True)
    [archive] = directory.iterdir()
    return archive.as_uri()


def create_git_repository(directory):
    """Commit a copy of the working tree's sources, so that uncommitted changes are tested too."""
    for name in "packaging", "service":
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (
        ["init", "--quiet"],
        ["add", "."],
        ["commit", "--no-gpg-sign", "--message", "Sources"],
    ):
        subprocess.run([*git, *arguments], check=True, stdout=subprocess.DEVNULL)
    return f"git+{directory.as_uri()}#subdirectory=packaging/client"


@pytest.mark.parametrize(
    ("source", "python", "extras"),
    [
        pytest.param("wheel", sys.executable, "gymnasium", id="wheel"),
        pytest.param("sdist", sys.executable, "", id="sdist"),
        pytest.param("git", NEWEST_PYTHON, "gymnasium", id="git"),
    ],
)
def test_client_installs_alone_and_trains(
    sqlite_server, tmp_path, monkeypatch, source, python, extras
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source_directory, environment = tmp_path / source, tmp_path / "venv"
    if source == "git":
        url = create_git_repository(source_directory)
    else:
        url = build_archive(source, source_directory)
    subprocess.run([python, "-m", "venv", "--without-pip", environment], check=True)
    interpreter = environment / "bin/python"
    install = [sys.executable, "-m", "pip", "--python", interpreter, "install", "--quiet"]
    subprocess.run(
        [*install, "--only-binary=:all:", f"monteq-client[{extras}] @ {url}"], check=True
    )

    [site_packages] = environment.glob("lib/*/site-packages")
    size = sum(path.stat().st_size for path in site_packages.rglob("*") if path.is_file())
    print(f"monteq-client[{extras}] on {site_packages.parent.name}: {size / 1e6:.0f} MB")
    assert size <= MAX_INSTALLED_BYTES

    command = [interpreter, "-I", "-W", "error", SCRIPT, f"client-{source}", extras]
    subprocess.run(command, cwd=tmp_path, env=build_environment(url=sqlite_server.url), check=True)
