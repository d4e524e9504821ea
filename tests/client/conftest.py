import pytest

from monteq import Client
from tests.support.api import make_unique_name


def read_log(learner):
    """Return the learner's stored steps, one dict each."""
    tables = (learner.episodes(receipt.sequence) for receipt in learner.receipts())
    return [row for table in tables for row in table.to_pylist()]


@pytest.fixture(scope="session")
def client(sqlite_server):
    with Client(sqlite_server.url, api_key="") as client:
        yield client


@pytest.fixture
def name():
    return make_unique_name("client")


@pytest.fixture
def create_learner(client):
    def create(algorithm="mc_epsilon_greedy", states=3, actions=2, gamma=0.9, mdp=(), **settings):
        name = make_unique_name("client")
        client.create_mdp(name, states=states, actions=actions, gamma=gamma, **dict(mdp))
        return client.create_learner(name, mdp=name, algorithm=algorithm, **settings)

    return create
