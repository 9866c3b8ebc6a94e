"""The HTTP APIs: thin dialects over one request and one event stream."""

from starlette.routing import Route

from coordinator.api import anthropic, ollama, openai
from coordinator.api.openapi import document_endpoint
from coordinator.services import Services

# Each is both served and described in /openapi.json.
ENDPOINTS = (
    *openai.ENDPOINTS,
    *anthropic.ENDPOINTS,
    *ollama.ENDPOINTS,
)


def routes(services: Services) -> list[Route]:
    return [endpoint.route(services) for endpoint in (*ENDPOINTS, document_endpoint(ENDPOINTS))]
