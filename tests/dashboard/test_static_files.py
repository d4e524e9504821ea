"""How the dashboard's files are served."""

import pytest

from tests.support.api import expect_problem, expect_success


def test_content_security_policy_allows_only_same_origin(sqlite_api):
    page = sqlite_api.http.get("/")
    assert page.headers["content-type"].startswith("text/html")
    policy = page.headers["content-security-policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "connect-src 'self'"} <= set(policy)


@pytest.mark.parametrize(
    ("file", "cache_control"), [("plotly.min.js", "max-age=86400"), ("main.js", "no-cache")]
)
def test_scripts_can_be_cached(sqlite_api, file, cache_control):
    headers = sqlite_api.http.head(f"/dashboard/{file}").headers
    assert headers["cache-control"] == cache_control
    revalidation = sqlite_api.http.get(
        f"/dashboard/{file}", headers={"If-None-Match": headers["etag"]}
    )
    assert revalidation.status_code == 304


@pytest.mark.parametrize(
    "file", ["", "none.js", "%2e%2e", "%2e%2e%2fsettings.py", "%00", "x" * 300]
)
def test_unknown_path_returns_404_problem(sqlite_api, file):
    expect_problem(sqlite_api.http.get(f"/dashboard/{file}"), 404)


def test_dashboard_is_absent_from_openapi(sqlite_api):
    expect_problem(sqlite_api.http.post("/"), 405)
    paths = expect_success(sqlite_api.http.get("/openapi.json"))["paths"]
    assert not [path for path in paths if path == "/" or "dashboard" in path]
