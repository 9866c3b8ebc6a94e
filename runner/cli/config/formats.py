"""Each client's settings, in the format that it reads."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from runner.cli.config.target import AGENT_CONTEXT, Target
from tutti_proto.joining import is_loopback

# For clients that insist on a key when the coordinator wants none.
_NO_KEY = "none"


@dataclass(frozen=True)
class ClientSettings:
    text: str
    advice: list[str]


def codex(target: Target) -> ClientSettings:
    lines = [
        f"model = {_toml(target.model.name)}",
        'model_provider = "tutti"',
        f"model_context_window = {target.model.context}",
        f"model_auto_compact_token_limit = {target.model.context - target.model.output}",
        "show_raw_agent_reasoning = true",
        'web_search = "disabled"  # or "live", if the coordinator has --hosted-search',
        "",
        "[features]",
        f"view_image = {json.dumps(target.model.vision)}",
        "",
        "[model_providers.tutti]",
        'name = "Tutti"',
        f"base_url = {_toml(f'{target.url}/v1')}",
        'wire_api = "responses"',
    ]
    if target.key:
        lines.append(f"http_headers = {{ Authorization = {_toml(f'Bearer {target.key}')} }}")
    where = "Save this as ~/.codex/tutti.config.toml, and run `codex --profile tutti`."
    return ClientSettings("\n".join(lines), [where, *_for_an_agent(target)])


def claude(target: Target) -> ClientSettings:
    # Side requests name other models, so each of those names must lead here too.
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    names = ("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL")
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key or _NO_KEY,
        "ANTHROPIC_API_KEY": "",  # or a key for Anthropic would be sent here
        **dict.fromkeys(names, target.model.name),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.model.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.model.output),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    where = 'Paste this into a shell, or run `eval "$(runner config claude)"`. Then run `claude`.'
    return ClientSettings(_exports(variables), [where, *_for_an_agent(target)])


def opencode(target: Target) -> ClientSettings:
    models = {
        model.name: {
            "name": model.name,
            "reasoning": model.reasons,
            "tool_call": model.calls_tools,
            "attachment": model.vision,
            "modalities": {"input": ["text", *["image"] * model.vision], "output": ["text"]},
            "limit": {"context": model.context, "output": model.output},
        }
        for model in target.models
        if model.chats
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Tutti",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key or _NO_KEY},
        "models": models,
    }
    chosen = f"tutti/{target.model.name}"
    settings = {"model": chosen, "small_model": chosen, "provider": {"tutti": provider}}
    text = json.dumps(settings, indent=2)
    # opencode expands these in the file's text, before it parses it.
    text = text.replace("{env:", r"\u007benv:").replace("{file:", r"\u007bfile:")
    where = "Save this as opencode.json in a project, or as ~/.config/opencode/opencode.json."
    return ClientSettings(text, [where, *_for_an_agent(target)])


def open_webui(target: Target) -> ClientSettings:
    url, key = f"{target.url}/v1", target.key or _NO_KEY
    variables = {
        "OPENAI_API_BASE_URL": url,
        "OPENAI_API_KEY": key,
        "ENABLE_OLLAMA_API": "false",  # or each model would be listed twice
        "DEFAULT_MODELS": target.model.name,
    }
    if embedder := next((model for model in target.models if model.embedding_size), None):
        variables |= {
            "RAG_EMBEDDING_ENGINE": "openai",
            "RAG_EMBEDDING_MODEL": embedder.name,
            "RAG_OPENAI_API_BASE_URL": url,
            "RAG_OPENAI_API_KEY": key,
        }
    advice = [
        "Paste this into a shell before Open WebUI's first start. After that it ignores them: "
        "give the URL and the key under Admin Settings > Connections."
    ]
    if is_loopback(urlsplit(target.url).hostname or ""):
        advice.append("In a container this address is the container's own: use --network=host.")
    if ";" in key:
        advice.append("Open WebUI splits OPENAI_API_KEY at `;`: use a key without one.")
    return ClientSettings(_exports(variables), advice)


def _for_an_agent(target: Target) -> Iterator[str]:
    model = target.model
    if not model.calls_tools:
        yield f"{model.name} cannot call tools, which an agent needs: choose another --model."
    if model.context < AGENT_CONTEXT:
        yield (
            f"{model.name} has a context of {model.context} tokens, and an agent wants "
            f"{AGENT_CONTEXT} or more: start its node with a larger --context."
        )


def _toml(text: str) -> str:
    """JSON's escapes are TOML's, but for surrogate pairs and a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _exports(variables: Mapping[str, str]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


FORMATS: dict[str, Callable[[Target], ClientSettings]] = {
    "codex": codex,
    "claude": claude,
    "opencode": opencode,
    "open-webui": open_webui,
}
