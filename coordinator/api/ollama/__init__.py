"""Ollama's API."""

from coordinator.api.ollama import embed, generation, models

ENDPOINTS = (*generation.ENDPOINTS, *embed.ENDPOINTS, *models.ENDPOINTS)
