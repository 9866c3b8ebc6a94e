"""The HTTP APIs: thin dialects over one request and one event stream."""

from dataclasses import replace

from starlette.routing import Route

from coordinator.api import anthropic, responses
from coordinator.api.llama_server import completion, rerank, tokenize
from coordinator.api.llama_server import embeddings as native_embeddings
from coordinator.api.llama_server import models as native_models
from coordinator.api.ollama import embed, generation, pull
from coordinator.api.ollama import models as ollama_models
from coordinator.api.openai import chat, completions, embeddings, models
from coordinator.api.openapi import document_router
from coordinator.api.responses import stored
from coordinator.api.responses.storage import response_store
from coordinator.services import Services

# As in llama-server, these also answer without /v1. Its own routes take the other two paths.
_V1_OPTIONAL = (chat, models, responses, stored)
_LLAMA_SERVER = (completion, native_embeddings, native_models, rerank, tokenize)
_OLLAMA = (generation, embed, ollama_models, pull)
_OTHERS = (completions, embeddings, anthropic, *_LLAMA_SERVER, *_OLLAMA)
# Each is both served and described in /openapi.json.
ENDPOINTS = (
    *(
        replace(endpoint, aliases=(endpoint.path.removeprefix("/v1"),))
        for module in _V1_OPTIONAL
        for endpoint in module.router
    ),
    *(endpoint for module in _OTHERS for endpoint in module.router),
)


def routes(services: Services) -> list[Route]:
    response_store(services)  # so that responses expire even if no request asks for one
    endpoints = (*ENDPOINTS, *document_router(ENDPOINTS))
    return [endpoint.route(services, path) for endpoint in endpoints for path in endpoint.paths]
