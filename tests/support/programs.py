"""Skipping of tests whose external programs are not installed."""

import os

import pytest


def require_program(program, name):
    """Return `program` if it is truthy. Otherwise skip the test, or fail it under CI."""
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return program
