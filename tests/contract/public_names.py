"""Lists the names that users' programs depend on: `python -m tests.contract.public_names`.

Run it at a release, to add that release's names to `public_names.json`.
"""

import inspect
import json
from annotationlib import Format
from pathlib import Path

import typer
from prometheus_client.metrics import MetricWrapperBase

import monteq.client
import monteq.client.gymnasium
from monteq import errors, metrics
from monteq.cli import app
from monteq.core.batch import Batch
from monteq.schemas.problems import PROBLEM_TYPE_PREFIX, PROBLEM_TYPES
from monteq.settings import Settings
from tests.support.doc_runner import ROOT

RELEASED_NAMES_PATH = Path(__file__).with_suffix(".json")


def list_public_names():
    """Return {category: {name: space-separated names of its fields, parameters or options}}."""
    document = json.loads((ROOT / "docs/openapi.json").read_text())
    return {
        "operations": dict(_list_operations(document)),
        "schemas": {
            name: " ".join(schema.get("properties", ()))
            for name, schema in document["components"]["schemas"].items()
        },
        "problem_types": {
            PROBLEM_TYPE_PREFIX + name: f"{status} {error.__name__}"
            for error, (status, name) in PROBLEM_TYPES.items()
        },
        "python": dict(_list_python_names()),
        "commands": dict(_list_commands(typer.main.get_command(app), "monteq")),
        "settings": {f"MONTEQ_{name.upper()}": "" for name in Settings.model_fields},
        "metrics": {
            metric.describe()[0].name: ""
            for metric in vars(metrics).values()
            if isinstance(metric, MetricWrapperBase)
        },
    }


def _list_operations(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            parameters = [parameter["name"] for parameter in operation.get("parameters", ())]
            yield f"{operation['operationId']}: {method.upper()} {path}", " ".join(parameters)


def _list_python_names():
    yield "monteq.errors.MonteqError", errors.MonteqError.__base__.__name__
    yield "monteq.core.batch.Batch", _list_parameters(Batch)
    yield "monteq.Client", _list_parameters(monteq.Client)
    for name in monteq.client.gymnasium.__all__:
        function = getattr(monteq.client.gymnasium, name)
        yield f"monteq.client.gymnasium.{name}", _list_parameters(function)
    for class_name in monteq.client.__all__:
        for name, member in inspect.getmembers(getattr(monteq.client, class_name)):
            if not name.startswith("_"):
                parameters = _list_parameters(member) if callable(member) else ""
                yield f"monteq.client.{class_name}.{name}", parameters


def _list_parameters(function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return " ".join(name for name in signature.parameters if name != "self")


def _list_commands(command, path):
    options = (name for parameter in command.params for name in parameter.opts)
    yield path, " ".join(name for name in options if name.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _list_commands(subcommand, f"{path} {name}")


if __name__ == "__main__":
    RELEASED_NAMES_PATH.write_text(json.dumps(list_public_names(), indent=2) + "\n")
