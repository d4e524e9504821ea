"""Continuous and wide states through the service: storage, download, listing and replay."""

import pyarrow as pa

from tests.support.api import expect_problem, expect_success, make_episode

WEAR = {"name": "wear", "continuous": True}
BINNED_WEAR = {"name": "wear", "edges": [0.5]}


def download_wear(learner):
    response = learner.http.get(f"{learner.path}/batches/1/episodes")
    table = pa.ipc.open_stream(response.content).read_all().to_pydict()
    return table["wear"] + table["next_wear"][-1:]


def test_replay_from_bins_to_continuous_states_preserves_values(api):
    values = [0.1 + 0.2, -1e-300, 0.75]
    binned = api.create_learner(api.create_mdp({"dimensions": [BINNED_WEAR]}, gamma=0.5))
    binned.post([make_episode([[value] for value in values], [0, 1], [0, 1], truncated=True)])
    mdp = api.create_mdp({"dimensions": [WEAR]}, gamma=0.5)
    continuous = api.create_learner(mdp, "fitted_q", replay={"learner": binned.name})
    assert download_wear(continuous) == values


def test_missing_value_is_stored_and_blocks_a_replay_onto_bins(api):
    learner = api.create_learner(api.create_mdp({"dimensions": [WEAR]}, gamma=0.5), "fitted_q")
    learner.post([make_episode([[0.25], [None], [3]], [0, 1], [0, 1], truncated=True)])
    assert download_wear(learner) == [0.25, None, 3]
    mdp = api.create_mdp({"dimensions": [BINNED_WEAR]}, gamma=0.5)
    response = api.try_create_learner(mdp, "empirical_model", replay={"learner": learner.name})
    expect_problem(response)
    assert "step 1: its entry in states has no value for 'wear'" in response.text


def test_wide_mdp_is_listed_with_its_dimensions(sqlite_api):
    labels = [f"label-{index}" for index in range(50)]
    dimensions = [WEAR, *({"name": f"x{index}", "labels": labels} for index in range(299))]
    name = sqlite_api.create_mdp({"dimensions": dimensions})
    listed = expect_success(sqlite_api.http.get("/v1/mdps", params={"limit": 10_000}))["mdps"]
    [info] = (info for info in listed if info["name"] == name)
    assert info["abridged"]
    assert info["states"]["dimensions"][:2] == [WEAR, {"name": "x0", "size": 50}]
