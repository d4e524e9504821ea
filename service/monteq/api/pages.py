"""The dashboard and Swagger UI. Their files contain no data, so they need no API key."""

from collections.abc import Callable
from importlib import resources
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

_CONTENT_SECURITY_POLICY = "; ".join(
    [
        "default-src 'none'",
        "script-src 'self'",
        "connect-src 'self'",
        "style-src 'self'",
        "style-src-elem 'self' 'unsafe-inline'",  # plotly.js adds style sheets, without a nonce
        "img-src 'self' data:",  # plotly.js renders heat maps as data: URLs
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
)
_SECURITY_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
}


def create_dashboard_routes() -> list[BaseRoute]:
    dashboard = StaticFiles(directory=Path(__file__).parents[1] / "dashboard")
    plotly = StaticFiles(directory=str(distribution("plotly").locate_file("plotly/package_data")))
    return [
        _create_static_route("/", dashboard, "no-cache", "index.html"),
        _create_static_route("/dashboard/plotly.min.js", plotly, "max-age=86400", "plotly.min.js"),
        _create_static_route("/dashboard/{file}", dashboard, "no-cache"),
    ]


def _create_static_route(
    path: str, files: StaticFiles, cache_control: str, file: str | None = None
) -> Route:
    async def serve_file(request: Request) -> Response:
        response = await files.get_response(file or request.path_params["file"], request.scope)
        response.headers.update(_SECURITY_HEADERS | {"Cache-Control": cache_control})
        return response

    return Route(path, serve_file, include_in_schema=False)


def create_docs_routes(get_document: Callable[[], dict[str, Any]]) -> list[BaseRoute]:
    """All URLs are relative, so that Swagger UI also works under a proxy's path prefix."""

    def serve_page(_: Request) -> Response:
        return get_swagger_ui_html(
            title="Monteq",
            openapi_url="docs.json",
            swagger_js_url="swagger/swagger-ui-bundle.js",
            swagger_css_url="swagger/swagger-ui.css",
            swagger_favicon_url="swagger/favicon.png",
            swagger_ui_parameters={"validatorUrl": None},
        )

    def serve_relative_document(_: Request) -> Response:
        """Without `servers`, "Try it out" would send its requests to the proxy's root."""
        return JSONResponse(get_document() | {"servers": [{"url": "."}]})

    swagger_directory = resources.files("fastapi_offline") / "static"
    return [
        Route("/openapi.json", lambda _: JSONResponse(get_document())),
        Route("/docs", serve_page),
        Route("/docs.json", serve_relative_document),
        Mount("/swagger", StaticFiles(directory=str(swagger_directory))),
    ]
