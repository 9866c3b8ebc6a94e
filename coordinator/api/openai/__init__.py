"""OpenAI's Chat Completions, Completions, Embeddings and Models, and their llama-server kin."""

from coordinator.api.openai import chat, models

ENDPOINTS = (*chat.ENDPOINTS, *models.ENDPOINTS)
