"""The OpenAPI document, generated from the types that validate requests and write replies."""

import inspect
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.routing import compile_path

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter, Endpoint
from coordinator.api.errors import error_body
from coordinator.errors import ApiError

_JSON = "application/json"
# Served by `coordinator.admin`, and listed for those who look here for them.
_STATUS_ROUTES = {
    "/health": "Answer 200 while the process lives.",
    "/ready": "Answer 200 once a model can be served, and 503 until then.",
    "/metrics": "Give Prometheus metrics.",
    "/api/cluster": "List the nodes, their models and their load.",
}


def document_router(endpoints: tuple[Endpoint, ...]) -> APIRouter:
    router = APIRouter()

    @router.add("GET", "/openapi.json")
    async def get_document(_: RequestContext) -> dict[str, Any]:
        return document(endpoints)

    return router


@cache
def document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    kinds = [kind for e in endpoints for kind in (e.body or Any, e.reply, _error_type(e))]
    schemas, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for index, endpoint in enumerate(endpoints):
        _, _, parameters = compile_path(endpoint.path)
        operation = _operation(endpoint, *schemas[3 * index : 3 * index + 3])
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in parameters
        ]
        for path in endpoint.paths:
            paths.setdefault(compile_path(path)[1], {})[endpoint.method.lower()] = operation
            # An id may stand only once.
            operation = {key: value for key, value in operation.items() if key != "operationId"}
    for path, summary in _STATUS_ROUTES.items():
        paths[path] = {"get": {"summary": summary, "responses": {"200": {"description": "OK."}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tutti", "version": version("tutti-runner")},
        "paths": paths,
        "security": [{}, {"bearer": []}, {"apiKey": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _error_type(endpoint: Endpoint) -> type:
    return type(error_body(endpoint.path, ApiError(400, "")))


def _operation(endpoint: Endpoint, body: object, reply: object, error: object) -> dict[str, Any]:
    replies: dict[str, object] = {_JSON: {"schema": reply}}
    if endpoint.streams:
        replies[endpoint.streams] = {}
    operation: dict[str, Any] = {
        "operationId": endpoint.handler.__name__,
        "summary": (inspect.getdoc(endpoint.handler) or "").partition("\n")[0],
        "responses": {
            "200": {"description": "The reply.", "content": replies},
            "default": {"description": "An error.", "content": {_JSON: {"schema": error}}},
        },
    }
    if endpoint.body:
        operation["requestBody"] = {"required": True, "content": {_JSON: {"schema": body}}}
    return operation
