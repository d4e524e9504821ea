"""HTTP behavior: upgrades, encodings, HEAD, parameter validation and route dependencies."""

import asyncio
import gzip
import json
import socket
from http.client import HTTPResponse
from typing import Annotated

import httpx
import pytest
from fastapi import APIRouter, Depends, Header

from monteq.api import app
from monteq.api.dependencies import READ_ACCESS, JsonBody, RawBody
from monteq.api.executors import Executors
from monteq.api.fast_path import FastRoute
from monteq.api.runtime import Runtime
from monteq.schemas.batches import PruneRequest
from monteq.server import open_context
from monteq.services import api_keys
from monteq.settings import Settings
from tests.support.api import expect_problem, expect_success, make_episode, make_unique_name

BATCH = json.dumps({"episodes": [make_episode([0], [0], [1])]}).encode()
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


def open_connection(server):
    address = httpx.URL(server.url)
    return socket.create_connection((address.host, address.port), 60)


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def test_upgrade_header_preserves_body_and_connection(sqlite_server, sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp())
    head = f"POST {learner.path}/episodes?wait=60 HTTP/1.1\r\nHost: localhost\r\n".encode() + H2C
    sized = head + b"Content-Length: %d\r\n\r\n" % len(BATCH)
    chunked = head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (
        len(BATCH),
        BATCH,
    )
    fragmentations = (
        [sized + BATCH],
        [sized, BATCH],
        [sized[:70], sized[70:] + BATCH[:9], BATCH[9:]],
        [chunked],
    )
    with open_connection(sqlite_server) as connection:
        for sequence, chunks in enumerate(fragmentations, 1):
            for chunk in chunks:
                connection.sendall(chunk)
                # After this round trip, the server has read the chunk.
                expect_success(sqlite_api.http.get("/healthz"))
            status, body = read_response(connection)
            assert (status, json.loads(body)["sequence"]) == (200, sequence)
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n" + H2C + b"\r\n")
        assert read_response(connection)[0] == 200


@pytest.mark.parametrize(
    "line", [b"GET /v1/mdps?" + b"x" * 66_000, b"CONNECT localhost:80"], ids=len
)
def test_oversized_url_or_connect_method_gets_400(sqlite_server, line):
    with open_connection(sqlite_server) as connection:
        connection.sendall(line + b" HTTP/1.1\r\nHost: localhost\r\n\r\n")
        status, body = read_response(connection)[:2]
        assert status == 400
        assert "urn:monteq:problem:bad-request" in str(body)


def test_gzip_body_equals_plain_body_and_has_same_size_limit(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp())

    def post_body(body, encoding="gzip"):
        headers = {"Content-Encoding": encoding, "Idempotency-Key": "same"}
        return sqlite_api.http.post(f"{learner.path}/episodes", content=body, headers=headers)

    compressed = gzip.compress(BATCH)
    assert (
        expect_success(post_body(compressed))["sequence"]
        == expect_success(post_body(BATCH, "identity"))["sequence"]
        == 1
    )
    for corrupt in BATCH, compressed[:-9], compressed[:12] + b"\xff" * 9 + compressed[21:]:
        assert expect_problem(post_body(corrupt))["pointer"] == "/headers/Content-Encoding"
    assert "gzip" in expect_problem(post_body(compressed, "br"), 415)["detail"]
    bomb = gzip.compress(b" " * 2**20) * 2000
    assert "MONTEQ_MAX_BODY_BYTES" in expect_problem(post_body(bomb), 413)["detail"]


def test_quoted_idempotency_key_equals_unquoted_key(sqlite_api):
    learner, batch = (
        sqlite_api.create_learner(sqlite_api.create_mdp()),
        [make_episode([0], [0], [1])],
    )
    assert [learner.post(batch, key=key)["sequence"] for key in ('"a"', "a", '"a')] == [1, 1, 2]


@pytest.mark.parametrize(
    ("path", "allowed"), [("/v1/mdps", "GET, POST"), ("/v1/learners/x", "DELETE, GET")]
)
def test_405_lists_all_allowed_methods(sqlite_api, path, allowed):
    expect_problem(response := sqlite_api.http.put(path), 405)
    assert response.headers["Allow"] == allowed


def test_large_spec_is_abridged_only_in_list(api):
    labels = [f"state {index}" for index in range(3000)]
    rules = [{"state": label, "actions": [1]} for label in labels]
    large, small = (
        api.create_mdp({"labels": labels}, legal_actions=rules),
        api.create_mdp({"labels": ["a"]}),
    )
    listed = {
        mdp["name"]: mdp for mdp in expect_success(api.http.get("/v1/mdps?limit=10000"))["mdps"]
    }
    full = expect_success(api.http.get(f"/v1/mdps/{large}"))
    assert (full.pop("legal_actions"), full["states"]) == (rules, {"labels": labels})
    assert listed[large] == full | {"states": {"size": 3000}, "abridged": True}
    assert listed[small] == expect_success(api.http.get(f"/v1/mdps/{small}"))


def test_repeated_creation_sets_display_and_omission_preserves_it(api):
    name, display = make_unique_name("mdp"), {"actions": {"labels": ["left", "right"]}}
    for extra_fields in {}, {"display": display}, {}:
        api.create_mdp(name=name, **extra_fields)
    assert expect_success(api.http.get(f"/v1/mdps/{name}"))["display"] == display


@pytest.mark.parametrize(
    ("method", "suffix", "pointer"),
    [
        ("GET", "/batches/many", "/path/sequence"),
        ("GET", f"/batches/{2**63}", "/path/sequence"),
        ("GET", "/batches?limit=many", "/query/limit"),
        ("GET", "/batches?limit=many&limti=1", "/query/limti"),
        ("GET", "/batches/1?wait=NaN", "/query/wait"),
        ("GET", "/log?name=many", "/query/name"),
        ("GET", "/q?many=1", "/query/many"),
        ("POST", "/prune?many=1", "/query/many"),
        ("POST", "/act?wait=many", "/query/wait"),
        ("POST", "/uploads", "/query/format"),
    ],
)
def test_invalid_parameter_is_located_and_not_echoed(sqlite_api, method, suffix, pointer):
    fault = expect_problem(sqlite_api.http.request(method, f"/v1/learners/absent{suffix}"))
    assert fault["pointer"] == pointer
    assert "many" not in fault["detail"]


def test_health_check_ignores_query_parameters(sqlite_api):
    expect_success(sqlite_api.http.get("/healthz?probe=1"))


def test_latency_is_recorded_by_operation_and_status(sqlite_api):
    sqlite_api.http.get("/v1/mdps/absent")
    sqlite_api.http.post("/v1/learners/absent/act", json={"states": []})
    sqlite_api.http.put("/v1/mdps")
    text = sqlite_api.http.get("/metrics").text
    for operation in "get_mdp", "act":
        assert f'monteq_request_seconds_count{{operation="{operation}",status="404"}}' in text
    assert 'status="405"' not in text


def test_dependencies_run_after_authorization_and_before_body_is_read(tmp_path, monkeypatch):
    router, events = APIRouter(), []

    async def get_tenant(tenant: str) -> str:
        events.append("dependency")
        return tenant.upper()

    @router.post("/custom", operation_id="call_custom", dependencies=READ_ACCESS)
    async def call_custom(
        tenant: Annotated[str, Depends(get_tenant)],
        body: Annotated[PruneRequest, Depends(JsonBody(PruneRequest))],
    ) -> list[str | int]:
        return [tenant, body.through]

    monkeypatch.setattr(app, "ROUTERS", (router,))
    monkeypatch.setattr("monteq.server.configure_logging", lambda _: None)
    context = open_context(Settings(database_url=f"sqlite:///{tmp_path}/db", require_key=True))
    headers = {"Authorization": f"Bearer {api_keys.create_key(context, 'reader', 'read')}"}
    transport = httpx.ASGITransport(app.create_app(Runtime(context, Executors(), None)))

    async def stream_body():
        events.append("body")
        yield b'{"through": 3}'

    async def post_body(headers):
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return await http.post("/custom?tenant=a", content=stream_body(), headers=headers)

    try:
        expect_problem(asyncio.run(post_body({})), 401)
        assert events == []
        assert expect_success(asyncio.run(post_body(headers))) == ["A", 3]
        assert events == ["dependency", "body"]
    finally:
        context.database.close()


def test_no_route_lets_fastapi_read_its_body():
    routes = [route for router in app.ROUTERS for route in router.routes]
    assert routes
    assert [route.name for route in routes if route.body_field] == []


async def handle_plain(body: Annotated[bytes, Depends(RawBody(None))]) -> None: ...
async def handle_with_header(token: Annotated[str, Header()]) -> None: ...


@pytest.mark.parametrize(
    ("handler", "dependencies"),
    [
        (handle_plain, ()),
        (handle_plain, (*READ_ACCESS, Depends(lambda: None))),
        (handle_with_header, READ_ACCESS),
    ],
)
def test_fast_path_rejects_declaration_that_it_would_ignore(handler, dependencies):
    router = APIRouter()
    router.post("/{name}", dependencies=dependencies)(handler)
    with pytest.raises(TypeError, match=handler.__name__):
        FastRoute(router.routes[0])


def test_head_response_is_flushed_and_keeps_connection(sqlite_server):
    with httpx.Client(base_url=sqlite_server.url, timeout=5) as client:
        for path in "/healthz", "/", "/healthz":
            head, full = client.head(path), client.get(path)
            assert (head.status_code, head.content) == (200, b"")
            assert int(head.headers["content-length"]) == len(full.content)
