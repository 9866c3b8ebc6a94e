"""What a client must be told: the address, a key, and the models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from coordinator.security.secrets import read_secrets
from runner.cli.client import Client, chats
from runner.errors import RunnerError

# An agent's own instructions and tools take much of this before the work starts.
AGENT_CONTEXT = 32_768
_PLACEHOLDER = "MODEL"


@dataclass(frozen=True)
class ServedModel:
    name: str
    context: int = AGENT_CONTEXT
    reasons: bool = True
    calls_tools: bool = True
    embedding_size: int = 0
    vision: bool = False
    chats: bool = True

    @property
    def output(self) -> int:
        """Clients keep this much of the context free for a reply."""
        return min(self.context // 4, 32_000)


@dataclass(frozen=True)
class Target:
    url: str
    key: str | None
    model: ServedModel
    models: tuple[ServedModel, ...]  # all of them, with `model` first
    warnings: tuple[str, ...] = ()


def find_target(client: Client, name: str | None, key: str | None, home: Path) -> Target:
    try:
        client.get("/health")
    except RunnerError as error:
        return _unchecked(client.url, key, name, str(error))
    key = key or _api_key(client, home)
    client = Client(client.url, key)
    models = [_model(entry) for entry in client.get("/v1/models")["data"]]
    chatting = [model for model in models if model.chats]
    if not (name or chatting):
        return _unchecked(client.url, key, name, "no node offers a chat model yet")
    if name:
        chosen = _model(client.get(f"/v1/models/{quote(name, safe='')}"))
    else:
        chosen = next((model for model in chatting if model.calls_tools), chatting[0])
    if not chosen.chats:
        gives = "embeddings" if chosen.embedding_size else "scores"
        raise RunnerError(f"{chosen.name} gives {gives}, not replies: choose another --model")
    others = [model for model in models if model != chosen]
    return Target(client.url, key, chosen, (chosen, *others))


def _unchecked(url: str, key: str | None, name: str | None, why: str) -> Target:
    model = ServedModel(name or _PLACEHOLDER)
    guessed = "context size is a guess" if name else "name and context size are placeholders"
    return Target(url, key, model, (model,), (f"The model's {guessed} ({why}).",))


def _api_key(client: Client, home: Path) -> str | None:
    """Never the admin key, which `client` holds on the coordinator's machine."""
    secrets = read_secrets(home) if client.key else None
    for key in (None, *([secrets.api_key] if secrets else [])):
        try:
            Client(client.url, key).get("/v1/models")
        except RunnerError as error:
            refusal = error
        else:
            return key
    raise RunnerError(f"{client.url} refused us; give the client's key as --key. {refusal}")


def _model(entry: Any) -> ServedModel:
    has, context = entry["capabilities"], entry["context_length"] or AGENT_CONTEXT
    vision = has.get("vision", False)  # an older coordinator does not say
    return ServedModel(
        entry["id"],
        context,
        has["reasoning"],
        has["tools"],
        has["embedding_size"],
        vision,
        chats(entry),
    )
