"""What a client must be told: the address, a key, and the models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from coordinator.security.secrets import read_secrets
from runner.cli.client import Client
from runner.errors import RunnerError

# An agent's own instructions and tools take much of this before the work starts.
AGENT_CONTEXT = 32_768
_PLACEHOLDER = "MODEL"


@dataclass(frozen=True)
class Model:
    name: str
    context: int = AGENT_CONTEXT
    reasons: bool = True
    calls_tools: bool = True
    embeds: bool = False

    @property
    def output(self) -> int:
        """Clients keep this much of the context free for a reply."""
        return min(self.context // 4, 32_000)


@dataclass(frozen=True)
class Target:
    url: str
    key: str | None
    model: Model
    models: tuple[Model, ...]  # all of them, with `model` first
    doubts: tuple[str, ...] = ()


def find_target(client: Client, name: str | None, key: str | None, home: Path) -> Target:
    try:
        client.get("/health")
    except RunnerError as error:
        return _unchecked(client.url, key, name, str(error))
    key = key or _everyday_key(client, home)
    client = Client(client.url, key)
    models = [_model(entry) for entry in client.get("/v1/models")["data"]]
    chatting = [model for model in models if not model.embeds]
    if not (name or chatting):
        return _unchecked(client.url, key, name, "no node offers a chat model yet")
    if name:
        chosen = _model(client.get(f"/v1/models/{quote(name, safe='')}"))
    else:
        chosen = next((model for model in chatting if model.calls_tools), chatting[0])
    if chosen.embeds:
        raise RunnerError(f"{chosen.name} gives embeddings, not replies: choose another --model")
    others = [model for model in models if model != chosen]
    return Target(client.url, key, chosen, (chosen, *others))


def _unchecked(url: str, key: str | None, name: str | None, why: str) -> Target:
    model = Model(name or _PLACEHOLDER)
    guessed = "context size is a guess" if name else "name and context size are stand-ins"
    return Target(url, key, model, (model,), (f"The model's {guessed} ({why}).",))


def _everyday_key(client: Client, home: Path) -> str | None:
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


def _model(entry: Any) -> Model:
    can = entry["capabilities"]
    context = entry["context_length"] or AGENT_CONTEXT
    return Model(entry["id"], context, can["reasoning"], can["tools"], bool(can["embedding_size"]))
