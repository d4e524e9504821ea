"""Proxy environment variables. The only proxy that receives a request is the test's server."""

import os

import pytest

from monteq import Client
from monteq.errors import Forbidden, InvalidInput
from tests.support.processes import find_free_port


@pytest.fixture
def set_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.mark.parametrize("scheme", ["socks5", "http", "ftp"])
def test_loopback_bypasses_proxy(sqlite_server, set_environment, scheme):
    set_environment("ALL_PROXY", f"{scheme}://127.0.0.1:{find_free_port()}")
    set_environment("NO_PROXY", "example.org,[::1]")
    with Client(sqlite_server.url, retry_seconds=0) as client:
        assert client._connection.get("/healthz") == {"status": "ok"}


def test_other_host_uses_proxy(sqlite_server, set_environment):
    set_environment("HTTP_PROXY", sqlite_server.url)
    set_environment("NO_PROXY", "localhost,[::1]")
    # The port is closed and the host is not loopback, so only the proxy can have responded.
    with Client(f"http://0.0.0.0:{find_free_port()}") as client, pytest.raises(Forbidden):
        client._connection.get("/healthz")


def test_unusable_proxy_is_rejected_unless_bypassed(set_environment):
    set_environment("ALL_PROXY", "ftp://me:secret@127.0.0.1:1")
    with pytest.raises(InvalidInput, match="NO_PROXY") as caught:
        Client("http://monteq.invalid")
    assert "secret" not in str(caught.value)
    set_environment("NO_PROXY", "[::1],.invalid")
    Client("http://monteq.invalid").close()


@pytest.mark.parametrize("password", ["p@secret/w", "p@secret#w", "1/secret"])
def test_password_is_never_parsed_as_host(password):
    with pytest.raises(InvalidInput) as caught:
        Client(f"http://me:{password}@127.0.0.1:8000")
    assert "secret" not in str(caught.value)
