"""The reasoning that a request asks for, as the nearest that the model has."""

from runner.models.card import EFFORTS, OFF
from runner.models.profile import Profile
from runner.prompts.conversation import Effort
from tutti_proto.generation_pb2 import Chat

USUAL_LEVELS = ("low", "medium", "high")


def resolve_effort(chat: Chat, profile: Profile) -> Effort:
    if not profile.reasoning_format:
        # It may reason in a form that we do not parse, so its template is told what was asked.
        switch = chat.thinking if chat.HasField("thinking") else None
        thinking = chat.effort != OFF if chat.effort else switch
        return Effort(thinking, chat.effort and _nearest(chat.effort, USUAL_LEVELS))
    level = chat.effort or _default_level(chat, profile)
    return Effort(level != OFF or not profile.toggleable, _nearest(level, profile.efforts))


def _default_level(chat: Chat, profile: Profile) -> str:
    if not chat.HasField("thinking"):
        return profile.default_effort
    if not chat.thinking:
        return OFF
    return "medium" if profile.default_effort == OFF else profile.default_effort


def _nearest(level: str, offered: tuple[str, ...]) -> str:
    """A tie goes to the higher level."""
    known = [name for name in reversed(EFFORTS) if name in offered]
    place = EFFORTS.index(level if level in EFFORTS else "medium")
    return min(known, key=lambda name: abs(EFFORTS.index(name) - place), default="")
