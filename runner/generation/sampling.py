"""Resolves a request's sampling: its own values, then the model's, then neutral ones."""

import secrets
from collections.abc import Mapping

from runner.engines.interface import SamplingParams
from tutti_proto import generation_pb2 as pb

_NEUTRAL = SamplingParams()
_SETTINGS = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
)


def resolve(requested: pb.Sampling, defaults: Mapping[str, float]) -> pb.Sampling:
    """Set every field, the seed too, so that another worker would draw the same tokens."""
    resolved = pb.Sampling(seed=secrets.randbits(63))
    for name in _SETTINGS:
        value = defaults.get(name, getattr(_NEUTRAL, name))
        setattr(resolved, name, max(0, int(value)) if name == "top_k" else value)
    resolved.MergeFrom(requested)
    return resolved


def for_engine(resolved: pb.Sampling) -> SamplingParams:
    """A reply that an older worker began has no value for the newer settings."""
    given = {field.name: value for field, value in resolved.ListFields()}
    settings = {name: given[name] for name in (*_SETTINGS, "repeat_last_n") if name in given}
    return SamplingParams(logit_bias=dict(resolved.logit_bias), seed=resolved.seed, **settings)
