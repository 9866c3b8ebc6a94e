import pytest

from runner.models.profile import Profile
from runner.prompts.conversation import Effort
from runner.prompts.reading import read_conversation
from tests.support.prompts import chat, user

LEVELS = Profile(
    reasoning_format="harmony", efforts=("low", "medium", "high"), default_effort="medium"
)
SWITCH = Profile(reasoning_format="think", toggleable=True, default_effort="medium")
OFF = Profile(reasoning_format="gemma", toggleable=True, default_effort="none")
GAPPED = Profile(reasoning_format="think", efforts=("low", "high"), default_effort="high")


@pytest.mark.parametrize(
    ("profile", "asked", "effort"),
    [
        (LEVELS, {}, Effort(True, "medium")),
        (LEVELS, {"effort": "none"}, Effort(True, "low")),
        (LEVELS, {"effort": "minimal"}, Effort(True, "low")),
        (LEVELS, {"effort": "max"}, Effort(True, "high")),
        (LEVELS, {"thinking": False}, Effort(True, "low")),
        (LEVELS, {"effort": "xhigh"}, Effort(True, "high")),
        (GAPPED, {"effort": "medium"}, Effort(True, "high")),
        (SWITCH, {}, Effort(True)),
        (SWITCH, {"effort": "none"}, Effort(False)),
        (SWITCH, {"effort": "minimal"}, Effort(True)),
        (SWITCH, {"effort": "high", "thinking": False}, Effort(True)),
        (SWITCH, {"thinking": False}, Effort(False)),
        (OFF, {}, Effort(False)),
        (OFF, {"thinking": True}, Effort(True)),
        (OFF, {"effort": "low"}, Effort(True)),
        (Profile(), {}, Effort(None)),
        (Profile(), {"thinking": False}, Effort(False)),
        (Profile(), {"effort": "max"}, Effort(True, "high")),
    ],
)
def test_a_request_gets_the_nearest_level(profile, asked, effort):
    assert read_conversation(chat(user("Hi"), **asked), profile).effort == effort
