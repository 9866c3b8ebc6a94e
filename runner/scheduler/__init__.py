"""Continuous batching above both engines: admission, prefix caching and speculation."""
