"""HTTP helpers for tests. Resource names are unique, so that tests can share a server."""

import uuid


def make_unique_name(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def expect_success(response):
    assert response.is_success, response.text
    return response.json()


def expect_problem(response, status=422):
    """Assert an error response and return its problem document, or its first error for a 422."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    return problem["errors"][0] if status == 422 else problem


def make_episode(states, actions, rewards, probabilities=None, **extra_fields):
    probability_field = {} if probabilities is None else {"behavior_probabilities": probabilities}
    return (
        {"states": states, "actions": actions, "rewards": rewards}
        | probability_field
        | extra_fields
    )


class Api:
    def __init__(self, http):
        self.http = http

    def create_mdp(self, states=2, actions=2, gamma=1.0, **extra_fields):
        """Create an MDP and return its name. An integer stands for a space of that size."""
        states, actions = (
            {"size": space} if isinstance(space, int) else space for space in (states, actions)
        )
        spec = {
            "name": make_unique_name("mdp"),
            "gamma": gamma,
            "states": states,
            "actions": actions,
        }
        return expect_success(self.http.post("/v1/mdps", json=spec | extra_fields))["name"]

    def try_create_learner(self, mdp, algorithm="mc_epsilon_greedy", **settings):
        spec = {"name": make_unique_name("learner"), "mdp": mdp, "algorithm": algorithm} | settings
        return self.http.post("/v1/learners", json=spec)

    def create_learner(self, mdp, algorithm="mc_epsilon_greedy", **settings):
        """Create a learner and wait until any replay has been applied."""
        info = expect_success(self.try_create_learner(mdp, algorithm, **settings))
        learner = Learner(self.http, info["name"])
        if info["accepted"]:
            learner.get("history", min_version=info["accepted"], wait=120)
        return learner


class Learner:
    def __init__(self, http, name):
        self.http, self.name, self.path = http, name, f"/v1/learners/{name}"

    def try_post(self, episodes, key=None, **query):
        headers = {"Idempotency-Key": key} if key else {}
        body = {"episodes": episodes}
        return self.http.post(f"{self.path}/episodes", json=body, params=query, headers=headers)

    def post(self, episodes, **query):
        """Post `episodes`, wait until they are applied and return the receipt."""
        receipt = expect_success(self.try_post(episodes, wait=120, **query))
        assert receipt["status"] == "applied", receipt
        return receipt

    def get(self, route="", **query):
        return expect_success(
            self.http.get(f"{self.path}/{route}".rstrip("/"), params=query or None)
        )

    def act(self, states, **body):
        return expect_success(self.http.post(f"{self.path}/act", json={"states": states} | body))

    def get_tables(self, **query):
        """Return the learned tables for exact comparison; JSON round-trips every float."""
        responses = {route: self.get(route, **query) for route in ("q", "values", "policy")}
        return {
            route: {
                key: value for key, value in response.items() if key not in ("version", "learner")
            }
            for route, response in responses.items()
        }
