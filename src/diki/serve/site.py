"""The pages and their files. Nothing on them comes from another host."""

import mimetypes
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from diki.review.pages import render

_POLICY = "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'"
_DOCS_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which browsers refuse


def add_pages(app: FastAPI, *, teach: bool, has_text: bool) -> None:
    """Add the pages. Call this last, since `/docs` describes the routes that exist by then."""

    def add(path: str, page: bytes, policy: str = _POLICY) -> None:
        async def show() -> HTMLResponse:
            return HTMLResponse(page, headers={"Content-Security-Policy": policy})

        app.add_api_route(path, show, include_in_schema=False)

    add("/ask" if teach else "/", render("ask.html", teach=teach, has_text=has_text))
    if teach:
        add("/", render("teach.html"))
    schema = app.openapi()
    routes = [
        (method.upper(), path, operation, _fields(operation, schema["components"]["schemas"]))
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
    ]
    add("/docs", render("routes.html", routes=routes), _DOCS_POLICY)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


def _fields(operation: dict[str, Any], schemas: dict[str, Any]) -> list[tuple[str, str, bool, str]]:
    """List each field's name, where it goes, whether it is required, and its description."""
    fields = [
        (each["name"], each["in"], each["required"], each.get("description", ""))
        for each in operation.get("parameters", [])
    ]
    for kind, content in operation.get("requestBody", {}).get("content", {}).items():
        body = schemas[content["schema"]["$ref"].rpartition("/")[2]]
        where = "JSON" if kind == "application/json" else "form"
        fields += [
            (name, where, name in body.get("required", ()), field.get("description", ""))
            for name, field in body["properties"].items()
        ]
    return fields
