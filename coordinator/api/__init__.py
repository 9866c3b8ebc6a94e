"""The HTTP APIs: thin dialects over one request and one event stream."""

from starlette.routing import Route

from coordinator.api import anthropic, responses
from coordinator.api.ollama import embed, generation
from coordinator.api.ollama import models as ollama_models
from coordinator.api.openai import chat, completions, embeddings, models, tokenize
from coordinator.api.openapi import document_router
from coordinator.api.responses import stored
from coordinator.api.responses.storage import response_store
from coordinator.services import Services

_OPENAI = (chat, completions, embeddings, models, tokenize, responses, stored)
_MODULES = (*_OPENAI, anthropic, generation, embed, ollama_models)
# Each is both served and described in /openapi.json.
ENDPOINTS = tuple(endpoint for module in _MODULES for endpoint in module.router)


def routes(services: Services) -> list[Route]:
    response_store(services)  # so that responses expire even if no request asks for one
    return [endpoint.route(services) for endpoint in (*ENDPOINTS, *document_router(ENDPOINTS))]
