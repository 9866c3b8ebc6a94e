"""What Ollama's request bodies share."""

from typing import Any

from msgspec import Struct


class OllamaBody(Struct):
    model: str | None = None

    @staticmethod
    def prepare(body: dict[str, Any]) -> None:
        """Go reads field names in any letter case, and .NET clients capitalise them."""
        _lower_keys(body)
        if isinstance(messages := body.get("messages"), list):
            for message in messages:
                if isinstance(message, dict):
                    _lower_keys(message)


def _lower_keys(fields: dict[str, Any]) -> None:
    for name in [name for name in fields if name != name.lower()]:
        fields.setdefault(name.lower(), fields.pop(name))
