"""Prompts written by a model's own Jinja template."""
