import json
import signal
import subprocess
import sys

import httpx
import pytest

from monteq.cli import main
from tests.support.processes import MONTEQ_EXECUTABLE, Process, build_environment, wait_until

# Sutton and Barto's figure 5.2: the highest sum on which to hit, by the dealer's card from the ace
# up, without a usable ace and then with one.
MAX_HIT_SUM = [16, 12, 12, 11, 11, 11, 16, 16, 16, 16, 18, 17, 17, 17, 17, 17, 17, 17, 18, 18]


@pytest.fixture
def run_cli(client, monkeypatch, capsys):
    """A function that runs a command and returns its exit code, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setenv("MONTEQ_URL", client.url)
        monkeypatch.setattr(sys, "argv", ["monteq", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run


def test_train_resumes_and_results_are_readable(run_cli, name):
    train = "train", "FrozenLake-v1", "--name", name, "--env-arg", "is_slippery=False"
    assert "95% interval" in run_cli(*train, "--episodes", "150", "--seed", "0")[1]
    summary = json.loads(run_cli(*train, "--episodes", "50", "--seed", "1", "--json")[1])
    assert summary["episodes"] == 200
    assert summary["exact_value"] == pytest.approx(0.99**5)
    assert summary["lower"] <= summary["value"] <= summary["upper"]

    rows = [line.split() for line in run_cli("learners")[1].splitlines()]
    assert [name, name, "empirical_model", "200"] in [row[:4] for row in rows]
    rows = [line.split() for line in run_cli("policy", name)[1].splitlines()]
    assert (rows[0], rows[-1]) == (["state", "row", "column", "action"], ["14", "3", "2", "right"])
    last_row = run_cli("policy", name, "--map")[1].splitlines()[-1].split()
    assert last_row == ["3", "-", "right", "right", "-"]
    assert json.loads(run_cli("values", name, "--json")[1])["values"][14:] == [1, None]
    assert "optimal value 0.95099" in " ".join(run_cli("evaluate", name)[1].split())
    assert f"Saved {name}" in run_cli("save", name, name)[1]


def test_train_stops_at_headroom_threshold(run_cli, name):
    train = "train", "CliffWalking-v1", "--name", name, "--steps", "30000", "--json"
    summary = json.loads(run_cli(*train, "--headroom", "20%", "--seed", "0")[1])
    assert summary["steps"] < 30_000
    assert summary["optimal_value"] - summary["exact_value"] <= summary["headroom"] + 1e-9
    assert summary["headroom"] <= 0.2 * abs(summary["value"])


def test_train_rejects_headroom_for_algorithm_without_it(run_cli, name):
    train, until = ("train", "FrozenLake-v1", "--name", name), ("--headroom", "5%")
    code, _, stderr = run_cli(*train, *until, "--algorithm", "mc_control")
    assert (code, "mc_control gives none" in stderr) == (2, True)
    assert run_cli(*train, "--episodes", "1", "--algorithm", "mc_epsilon_greedy")[0] == 0
    assert "mc_epsilon_greedy gives none" in run_cli(*train, *until)[2]


def test_train_reports_chosen_bins_and_accepts_explicit_bins(run_cli, name):
    train = "train", "CartPole-v1", "--steps", "50", "--algorithm", "mc_epsilon_greedy"
    code, stdout, stderr = run_cli(*train, "--name", name)
    assert (code, stderr.count(" bins")) == (0, 4)
    assert "steps 50" in " ".join(stdout.split())
    stderr = run_cli(*train, "--name", f"{name}-2", "--bins", "1,1,-0.2:0.2:6,3")[2]
    assert "pole_angle: 6 bins from -0.2 to 0.2" in stderr
    assert run_cli(*train, "--bins", "many")[0] == run_cli(*train, "--headroom", "x")[0] == 2


def test_headroom_option_selects_a_table_and_action_values_are_printed(run_cli, client, name):
    stderr = run_cli("train", "Pendulum-v1", "--name", name, "--headroom", "1", "--steps", "5")[2]
    assert "torque: the values -2, -1, 0, 1, 2" in stderr
    assert client.learner(name).algorithm == "empirical_model"


def test_network_is_trained_evaluated_and_exported(run_cli, name, tmp_path):
    train = "train", "CartPole-v1", "--name", name, "--max-steps", "200", "--seed", "0"
    train_output = run_cli(*train, "--steps", "100", "--evaluation-episodes", "10")[1]
    for stdout in train_output, run_cli("evaluate", name)[1]:
        with_interval = [line.split("  ")[0] for line in stdout.splitlines() if "95%" in line]
        assert with_interval[:3] == ["score", "episode length", "value"]
    summary = json.loads(run_cli("evaluate", name, "--json")[1])
    assert summary["value"] != summary["score"] == pytest.approx(summary["episode_length"])

    code, _, stderr = run_cli("policy", name)
    assert (code, "'cart_position' is continuous" in stderr) == (1, True)
    assert run_cli("save", name, name)[0] == 0
    for file in tmp_path / "policy.json", tmp_path / "policy.onnx":
        assert run_cli("export", name, "saved-policy", str(file))[0] == 0
        assert b"cart_position" in file.read_bytes()


def test_missing_box2d_is_reported_with_install_commands(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    for module in [module for module in sys.modules if module.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, module)
    code, _, stderr = run_cli("train", "LunarLander-v3")
    assert (code, "pip install --no-build-isolation box2d-py" in stderr) == (1, True)


def test_tables_have_one_column_per_dimension_and_omit_unvisited_states(run_cli, create_learner):
    dimensions = [{"name": "room", "labels": ["地下", "attic"]}, {"name": "lit", "size": 2}]
    learner = create_learner(states={"dimensions": dimensions})
    step = {"states": [("地下", 1)], "actions": [1]}
    learner.send([step | {"rewards": [reward]} for reward in (1, 2)], wait=60)
    _, stdout, stderr = run_cli("policy", learner.name)
    assert stdout.splitlines() == ["room  lit  action", "地下    1       1"]
    assert "3 of 4 states have no data" in stderr
    rows = [line.split() for line in run_cli("values", learner.name, "--all")[1].splitlines()]
    assert rows[1] == ["地下", "0", "-", "-", "0"]
    assert rows[2][:3] == ["地下", "1", "1.5"]


@pytest.mark.parametrize("options", [[], ["--kind", "behavior"], ["--json"]])
def test_labels_are_escaped_and_not_parsed_as_markup(run_cli, create_learner, options):
    labels = ["[bold]x[/nope]", "\x1b]0;title\x07\x9b2J\nrow\u202e"]
    learner = create_learner(states=labels, actions=labels)
    learner.send([{"states": labels, "actions": labels, "rewards": [0, 1]}], wait=60)
    code, stdout, _ = run_cli("policy", learner.name, *options)
    assert code == 0
    assert labels[0] in stdout
    assert all(line.isprintable() for line in stdout.split("\n"))
    if "--json" in options:
        assert json.loads(stdout)["greedy"] == labels
    else:
        assert stdout.count("\n") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["policy", "nobody"], "nobody"),
        (["values", "a/b"], "is not a name"),
        (["learners", "--url", "localhost:1"], "must look like"),
        (["train", "Nothing-v0"], "cannot make 'Nothing-v0'"),
        (["train", "FrozenLake-v1", "--env-arg", "colour=1"], "colour"),
        (["train", "CartPole-v1", "--bins", "3,3"], "4 continuous state dimensions"),
        (["train", "FrozenLake-v1", "--name", "greedy-lake", "--epsilon", "0.2"], "epsilon"),
    ],
)
def test_error_prints_one_line_and_exits_with_1(run_cli, arguments, message):
    code, stdout, stderr = run_cli(*arguments)
    assert (code, stdout, stderr.count("\n")) == (1, "", 1)
    assert stderr.startswith("error: ")
    assert message in stderr


def test_traceback_omits_local_variables():
    program = (
        "from monteq.cli import app, main\n"
        "@app.command()\n"
        "def crash():\n"
        "    key = 'hunter' + '2'\n"
        "    raise RuntimeError\n"
        "main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, "crash"], capture_output=True, text=True
    )
    assert (result.returncode, "RuntimeError" in result.stderr) == (1, True)
    assert "hunter2" not in result.stderr


def test_demo_prints_textbook_policy_and_keeps_serving():
    with Process([MONTEQ_EXECUTABLE, "demo", "--seed", "0"], build_environment(port=0)) as demo:
        url = demo.wait_for_log_event("listening")["url"]
        wait_until(lambda: "Still serving" in demo.output or demo.popen.poll() is not None)
        rows = [row for row in map(str.split, demo.output.splitlines()) if len(row) == 22]
        actions = {
            (int(row[0]), column): action
            for row in rows
            for column, action in enumerate(row[1:11] + row[12:])
        }
        expected = {
            (total, column): ".H"[total <= MAX_HIT_SUM[column]] for total, column in actions
        }
        assert len(actions) == 200
        # In two cells the actions' values are within 0.003 of each other.
        assert {cell for cell in actions if actions[cell] != expected[cell]} <= {(16, 9), (12, 3)}
        assert httpx.get(f"{url}/v1/learners/demo", trust_env=False).json()["episodes"] > 10**6
        assert demo.stop(signal.SIGINT) == 0


def test_unencodable_label_is_escaped(client, create_learner):
    learner = create_learner(states=["café"])
    learner.send([{"states": ["café"], "actions": [1], "rewards": [1]}], wait=120)
    env = build_environment(url=client.url) | {"PYTHONIOENCODING": "ascii"}
    assert rb"caf\xe9" in subprocess.check_output(
        [MONTEQ_EXECUTABLE, "policy", learner.name], env=env
    )


def test_commands_print_learner_warnings(run_cli, create_learner, tmp_path, monkeypatch):
    learner = create_learner()
    learner.send([{"states": [0], "actions": [0], "rewards": [1]}], wait=60)
    info_with_warnings = learner.info().model_copy(
        update={"failed_batches": 2, "warnings": ["it changed"]}
    )
    monkeypatch.setattr(type(learner), "info", lambda _: info_with_warnings)
    extra_arguments = {"save": [learner.name], "export": ["episodes", str(tmp_path / "log.csv")]}
    for command in "policy", "values", "evaluate", "save", "export":
        stderr = run_cli(command, learner.name, *extra_arguments.get(command, ()))[2]
        assert "failed batches, left out: 2" in stderr
        assert "it changed" in stderr
