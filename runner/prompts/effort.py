"""One reasoning control, from every spelling of it."""

from runner.models.card import EFFORTS
from runner.models.hints import SWITCHES
from runner.models.profile import Profile
from runner.prompts.conversation import Effort, Json
from tutti_proto.generation_pb2 import Chat


def resolve_effort(chat: Chat, options: Json, profile: Profile) -> Effort:
    asked = _asked(chat, options, profile)
    if not profile.reasoning_format:
        return Effort(thinking=asked != "none" if asked else None)
    level = asked or profile.default_effort
    thinking = level != "none" or not profile.toggleable
    return Effort(thinking, _nearest(level, profile.efforts))


def _asked(chat: Chat, options: Json, profile: Profile) -> str:
    if chat.effort:
        return chat.effort
    switches = [options[name] for name in SWITCHES if isinstance(options.get(name), bool)]
    thinking = chat.thinking if chat.HasField("thinking") else next(iter(switches), None)
    if thinking is False:
        return "none"
    if options.get("reasoning_effort") in (EFFORTS[1:] if thinking else EFFORTS):
        return str(options["reasoning_effort"])
    if thinking:
        return "medium" if profile.default_effort == "none" else profile.default_effort
    return ""


def _nearest(level: str, offered: tuple[str, ...]) -> str:
    """A tie goes to the higher level."""
    if level in offered:
        return level
    known = [name for name in reversed(EFFORTS) if name in offered]
    place = EFFORTS.index(level if level in EFFORTS else "medium")
    return min(known, key=lambda name: abs(EFFORTS.index(name) - place), default="")
