"""The Python client. It imports no server code, and is also distributed as monteq-client."""

from monteq.client.client import Client
from monteq.client.learner import Learner
from monteq.client.policy import Policy
from monteq.client.recorder import Episode, Recorder
from monteq.client.saved_policy import ExportedPolicy, SavedPolicy
from monteq.client.tables import ActionValues, Choices, SavedTable, Solution, Values

__all__ = [
    "ActionValues",
    "Choices",
    "Client",
    "Episode",
    "ExportedPolicy",
    "Learner",
    "Policy",
    "Recorder",
    "SavedPolicy",
    "SavedTable",
    "Solution",
    "Values",
]
