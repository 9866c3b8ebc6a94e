"""A model's Jinja chat template: running it in a sandbox, and probing what it supports."""
