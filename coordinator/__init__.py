"""The HTTP APIs, and routing to workers."""
