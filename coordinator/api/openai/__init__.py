"""OpenAI's Chat Completions, Completions, Embeddings and Models, and llama-server's additions."""

from coordinator.api.openai import chat, completions, embeddings, models, tokenize

ENDPOINTS = (
    *chat.ENDPOINTS,
    *completions.ENDPOINTS,
    *embeddings.ENDPOINTS,
    *models.ENDPOINTS,
    *tokenize.ENDPOINTS,
)
