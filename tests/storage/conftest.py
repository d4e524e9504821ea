"""An in-process service, with no HTTP server and no worker thread."""

import json

import pytest

from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec
from monteq.schemas.queries import BatchQuery
from monteq.services import batches, learner_creation, learners, mdps, state_cache
from monteq.services.context import AppContext
from monteq.settings import Settings
from monteq.storage.migration import migrate_database
from monteq.worker import apply_batches
from monteq.worker.retries import RetryTracker


class LocalContext(AppContext):
    def add_learner(self, name, states, algorithm="mc_epsilon_greedy", **settings):
        spec = {"name": name, "gamma": 0.9, "states": states, "actions": {"size": 2}}
        mdps.create_mdp(self, MdpSpec(**spec))
        learner_creation.create_learner(
            self, LearnerSpec(name=name, mdp=name, algorithm=algorithm, **settings)
        )
        return learners.get_learner_version(self, name).learner

    def post(self, learner, episodes, times=1):
        body = json.dumps({"episodes": episodes}).encode()
        entries = [
            batches.prepare_log_entry(self, learner, body, BatchQuery(), None) for _ in range(times)
        ]
        batches.accept_batches(self, [(learner.id, entry) for entry in entries])

    def run_job(self, learner, large=True):
        return apply_batches.apply_next_batches(
            self, learner.id, RetryTracker(self), lambda *_: None, large=large
        )

    def get_state(self, learner):
        return state_cache.get_current_state(
            self, learners.get_learner_version(self, learner.spec.name)
        )

    def query_scalar(self, query):
        with self.database.connect() as connection:
            return connection.exec_driver_sql(query).scalar()


@pytest.fixture
def open_context(database_url):
    """Each call opens another context on the same database, as a separate process would."""
    contexts = []

    def open_another():
        contexts.append(context := LocalContext(Settings(database_url=database_url)))
        migrate_database(context.database)
        return context

    yield open_another
    for context in contexts:
        context.database.close()
