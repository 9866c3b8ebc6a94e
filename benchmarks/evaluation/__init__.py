"""Scores a real model on tasks with checkable answers, through Tutti and through llama-server."""
