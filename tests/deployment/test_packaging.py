"""The full distribution's wheel, installed outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.api import Api, make_episode
from tests.support.processes import Server, build_environment

ROOT = Path(__file__).parents[2]


def test_wheel_migrates_and_learns_outside_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # JIT compilation of the installed copy would take half a minute. `make image` covers it.
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    # The wheel is built from the sdist, which must also contain the migrations.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    install = [
        "--python",
        environment / "bin/python",
        "install",
        "--no-deps",
        "--no-index",
        *tmp_path.glob("*.whl"),
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    # Reuse this environment's dependencies. Its editable-install .pth file is not processed.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    print_location = [environment / "bin/python", "-c", "import monteq; print(monteq.__file__)"]
    assert subprocess.check_output(print_location, cwd=tmp_path, text=True).startswith(
        str(environment)
    )

    with (
        Server(f"sqlite:///{tmp_path}/monteq.db", program=environment / "bin/monteq") as server,
        server.create_http_client() as http,
    ):
        api = Api(http)
        learner = api.create_learner(api.create_mdp(1, 2))
        learner.post([make_episode([0], [0], [1]), make_episode([0], [1], [2])])
        assert learner.get("policy")["greedy"] == [1]
        assert "Monteq" in http.get("/").text


def test_kernels_compile_without_writable_cache():
    unwritable_cache = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "/dev/null/numba",
    }
    script = (
        "import numpy as np; from monteq.algorithms.policies import sample_actions; "
        "print(*sample_actions(np.eye(2), np.zeros(2))[0])"
    )
    command = [sys.executable, "-c", script]
    assert (
        subprocess.check_output(command, env=build_environment() | unwritable_cache, text=True)
        == "0 1\n"
    )
