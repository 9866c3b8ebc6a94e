"""The HTTP APIs: thin dialects over one request and one event stream."""

from starlette.routing import Route

from coordinator.api import anthropic, ollama, openai, responses
from coordinator.api.openapi import document_endpoint
from coordinator.api.responses.storage import response_store
from coordinator.services import Services

# Each is both served and described in /openapi.json.
ENDPOINTS = (
    *openai.ENDPOINTS,
    *responses.ENDPOINTS,
    *anthropic.ENDPOINTS,
    *ollama.ENDPOINTS,
)


def routes(services: Services) -> list[Route]:
    response_store(services)  # so that responses expire even if no request asks for one
    return [endpoint.route(services) for endpoint in (*ENDPOINTS, document_endpoint(ENDPOINTS))]
