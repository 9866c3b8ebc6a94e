"""Prompts rendered by a model's own Jinja template."""
