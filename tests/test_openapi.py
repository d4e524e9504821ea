"""The service conforms to its OpenAPI document."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.api import Api, expect_success, make_episode
from tests.support.doc_runner import ROOT
from tests.support.processes import Server

DOCUMENT = json.loads((ROOT / "docs/openapi.json").read_text())
OPERATIONS = [
    (method.upper(), path) for path, methods in DOCUMENT["paths"].items() for method in methods
]
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def isolated_server(tmp_path_factory):
    """A separate server: the examples use fixed names, and generated requests need low limits."""
    database_url = f"sqlite:///{tmp_path_factory.mktemp('openapi')}/monteq.db"
    with Server(database_url, max_cells=10_000) as server:
        yield server
        assert "Traceback" not in server.output, server.output[-5000:]


@pytest.fixture(scope="module")
def http(isolated_server):
    with isolated_server.create_http_client() as http:
        yield http


@pytest.fixture(scope="module")
def schema():
    return schemathesis.openapi.from_dict(DOCUMENT)


@pytest.fixture(scope="module")
def resource_names(http):
    """The name of an existing resource in each collection, so that requests do not all get 404."""
    api = Api(http)
    transitions = {
        "states": [0, 0, 1, 1],
        "actions": [0, 1, 0, 1],
        "probabilities": [1] * 4,
        "next_states": [1] * 4,
        "rewards": [0, 1, 2, 3],
        "terminated": [False, True, True, True],
    }
    mdp = api.create_mdp(transitions=transitions, initial={"states": [0], "probabilities": [1]})
    learner = api.create_learner(mdp, "mc_control")
    learner.post([make_episode([0, 1], [0, 1], [0, 3])])
    expect_success(http.post("/v1/policies", json={"name": "saved", "learner": learner.name}))
    return {"mdps": mdp, "learners": learner.name, "policies": "saved"}


def test_served_document_matches_committed_document(http):
    assert expect_success(http.get("/openapi.json")) == DOCUMENT, "run `make openapi`"


def test_every_json_body_has_a_valid_example(http):
    for path, methods in DOCUMENT["paths"].items():
        content = methods.get("post", {}).get("requestBody", {}).get("content", {})
        if "application/json" in content:
            model = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
            name = "bj-1" if path.startswith("/v1/policies") else "bj"
            query = {"wait": 120} if path.endswith("/episodes") else None
            for example in DOCUMENT["components"]["schemas"][model]["examples"]:
                expect_success(http.post(path.format(name=name), json=example, params=query))
    assert expect_success(http.get("/v1/policies/bj-1"))["episodes"] == 1


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_generated_requests_get_documented_responses(
    isolated_server, http, schema, resource_names, method, path
):
    operation = schema[path][method]
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])

    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(cases, st.integers(0, 3))
    def check_case(case, variant):
        if "{name}" in path and method != "DELETE" and variant < 3:
            case.path_parameters["name"] = resource_names[path.split("/")[2]]
        if "{sequence}" in path and variant < 2:
            case.path_parameters["sequence"] = 1
        if "wait" in case.query:  # a valid value may be up to an hour
            case.query["wait"] = 0
        case.call_and_validate(base_url=isolated_server.url, checks=CHECKS)

    check_case()
