"""llama-server's `samplers`: which of them apply, and in what order."""

from typing import Annotated

from msgspec import Meta

from coordinator.api.errors import unsupported
from tutti_proto.generation_pb2 import Sampling

# Names, or a letter for each.
Samplers = Annotated[list[str], Meta(max_length=64)] | Annotated[str, Meta(max_length=64)]

# Each of ours, in the order in which it applies, with the settings that switch it off. The place of
# temperature is fixed, so it is not among them.
_OFF: dict[str, dict[str, float]] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "topk": {"top_k": 0},
    "typp": {"typical_p": 1},
    "topp": {"top_p": 1},
    "minp": {"min_p": 0},
}
_SPELLINGS = {
    "e": "penalties",
    "k": "topk",
    "y": "typp",
    "p": "topp",
    "m": "minp",
    "i": "infill",
    **dict.fromkeys(("typ", "typical", "typicalp"), "typp"),
    **dict.fromkeys(("t", "temp"), "temperature"),
    "nucleus": "topp",
}
# llama.cpp's infill sampler keeps only likely tokens. So does this, more leniently.
_INFILL_MIN_P = 0.2


def keep_samplers(sampling: Sampling, samplers: Samplers | None) -> None:
    """Switch off those that are not listed. Those that we lack are refused by their own options."""
    if not (listed := _names(samplers)):
        return
    active = [name for name in listed if name in _OFF and _changes(sampling, _OFF[name])]
    if active != [name for name in _OFF if name in active]:
        cure = "List them as penalties, top_k, typ_p, top_p, min_p."
        raise unsupported("samplers", "this order", cure)
    for name, settings in (_OFF | {"temperature": {"temperature": 1}}).items():
        if name not in listed:
            for field, value in settings.items():
                setattr(sampling, field, value)
    if "infill" in listed:
        sampling.min_p = max(sampling.min_p, _INFILL_MIN_P)


def sampler_warnings(samplers: Samplers | None) -> list[str]:
    if "infill" in _names(samplers):
        return [f"samplers: a min_p of {_INFILL_MIN_P} takes the place of infill."]
    return []


def _names(samplers: Samplers | None) -> list[str]:
    names = (name.strip().lower().replace("_", "").replace("-", "") for name in samplers or ())
    return list(dict.fromkeys(_SPELLINGS.get(name, name) for name in names if name))


def _changes(sampling: Sampling, off: dict[str, float]) -> bool:
    given = {field.name: value for field, value in sampling.ListFields()}
    return any(given.get(field, value) != value for field, value in off.items())
