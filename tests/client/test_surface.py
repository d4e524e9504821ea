import subprocess
import sys

import monteq
import monteq.client
import monteq.client.gymnasium

PUBLIC_MEMBERS = {
    "Client": "close create_learner create_mdp delete_mdp learner learners mdp mdps "
    "saved_policies saved_policy solution",
    "Learner": "act algorithm choices compare delete episodes evaluation history info log mdp "
    "mdp_name policy prune q receipt receipts recorder retry save_policy send send_arrays "
    "send_batch skip starts upload values wait",
    "Recorder": "close episode flush policy",
    "Episode": "act discard end reward score took truncate",
    "Policy": "as_input row sample",
    "SavedPolicy": "act as_input delete export table",
    "ExportedPolicy": "act as_input export_onnx load",
    "ActionValues": "row",
    "Choices": "row",
    "SavedTable": "row",
    "Solution": "row",
    "Values": "row",
}


def list_imported_modules(code):
    program = f"{code}\nimport sys\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_public_members_match_snapshot():
    def list_public_members(name):
        return " ".join(member for member in dir(getattr(monteq.client, name)) if member[0] != "_")

    assert monteq.Client is monteq.client.Client
    assert {name: list_public_members(name) for name in monteq.client.__all__} == PUBLIC_MEMBERS
    assert monteq.client.gymnasium.__all__ == ["play", "spec_of", "train"]


def test_client_imports_no_server_library():
    modules = list_imported_modules(
        "from monteq import Client; import monteq.formats.batch_to_table"
    )
    assert not modules & {"numba", "fastapi", "sqlalchemy", "scipy", "gymnasium"}


def test_cli_help_imports_no_heavy_library():
    modules = list_imported_modules(
        "from monteq.cli import app; app(['--help'], standalone_mode=False)"
    )
    assert not modules & {"numpy", "pydantic", "httpx", "rich", "sqlalchemy"}
