"""llama-server's forms of a prompt."""

from msgspec import Struct

from coordinator.api.errors import invalid, unsupported
from coordinator.api.sampling import TokenId
from tutti_proto.generation_pb2 import RawPrompt

_MAX_PARTS = 4096

# A text, token ids, or both in one list.
Mixed = str | list[str | TokenId]


class PromptObject(Struct):
    prompt_string: Mixed
    multimodal_data: list[str] | None = None


# One prompt, or a list of prompts. A list that holds a token id is one prompt.
Prompts = str | PromptObject | list[str | TokenId | PromptObject | list[str | TokenId]]


def read_prompts(given: Prompts, field: str, most: int) -> list[RawPrompt]:
    if not isinstance(given, list):
        return [_prompt(given, field)]
    several = [item for item in given if not isinstance(item, int)]
    if len(several) < len(given):
        flat = [item for item in given if isinstance(item, str | int)]
        if len(flat) < len(given):
            raise invalid(field, "a list with a token id is one prompt: give only ids and strings.")
        return [mixed_prompt(flat, field)]
    if not 0 < len(several) <= most:
        raise invalid(field, f"expected 1 to {most} items, got {len(several)}.")
    return [_prompt(item, f"{field}[{index}]") for index, item in enumerate(several)]


def _prompt(given: Mixed | PromptObject, field: str) -> RawPrompt:
    if not isinstance(given, PromptObject):
        return mixed_prompt(given, field)
    if given.multimodal_data:
        cure = "Send images to /v1/chat/completions."
        raise unsupported(f"{field}.multimodal_data", "media in a raw prompt", cure)
    return mixed_prompt(given.prompt_string, field)


def mixed_prompt(given: Mixed, field: str) -> RawPrompt:
    if isinstance(given, str):
        return RawPrompt(text=given)
    parts: list[RawPrompt] = []
    for item in given:
        if isinstance(item, str):
            parts.append(RawPrompt(text=item))
        elif parts and parts[-1].tokens:
            parts[-1].tokens.append(item)
        else:
            parts.append(RawPrompt(tokens=[item]))
        if len(parts) > _MAX_PARTS:
            raise invalid(field, f"expected at most {_MAX_PARTS} strings and runs of tokens.")
    return parts[0] if len(parts) == 1 else RawPrompt(parts=parts)
