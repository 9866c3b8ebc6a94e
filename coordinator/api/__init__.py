"""The HTTP APIs: thin dialects over one request and one event stream."""

from starlette.routing import Route

from coordinator.api import openai
from coordinator.services import Services

ENDPOINTS = (*openai.ENDPOINTS,)


def routes(services: Services) -> list[Route]:
    return [endpoint.route(services) for endpoint in ENDPOINTS]
