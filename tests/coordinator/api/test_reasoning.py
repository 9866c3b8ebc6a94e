"""Every spelling of the reasoning controls reaches the worker as the same request."""

import json

import pytest

from coordinator.api.reasoning import set_reasoning
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Chat

CHAT, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/messages", "/api/chat"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}

SPELLINGS = {
    ("high", None, None): [
        (CHAT, {"reasoning_effort": "high"}),
        (CHAT, {"reasoning": {"effort": "high"}}),
        (CHAT, {"chat_template_kwargs": {"reasoning_effort": "high"}}),
        (CHAT, {"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": "low"}}),
        (CHAT, {"think": "high"}),
        (MESSAGES, {"output_config": {"effort": "high"}}),
        (OLLAMA, {"think": "high"}),
    ],
    ("", False, None): [
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        (CHAT, {"chat_template_kwargs": {"thinking": False}}),
        (CHAT, {"reasoning": {"enabled": False}}),
        (CHAT, {"thinking": {"type": "disabled"}}),
        (CHAT, {"thinking": False}),
        (CHAT, {"enable_thinking": False}),
        (CHAT, {"think": False}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (OLLAMA, {"think": False}),
    ],
    ("", True, None): [(MESSAGES, {"thinking": {"type": "adaptive"}}), (OLLAMA, {"think": True})],
    ("", None, 0): [
        (CHAT, {"thinking_token_budget": 0}),
        (CHAT, {"reasoning": {"max_tokens": 0}}),
        (CHAT, {"reasoning_budget_tokens": 0}),
        (CHAT, {"thinking_budget_tokens": 0}),
        (OLLAMA, {"options": {"thinking_token_budget": 0}}),
    ],
    ("", True, 64): [
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 64}}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 64}}),
    ],
    ("", None, None): [(CHAT, {"reasoning_budget_tokens": -1}), (MESSAGES, {}), (OLLAMA, {})],
}


@pytest.mark.parametrize("meaning", SPELLINGS, ids=str)
def test_spellings(sent, meaning):
    for path, fields in SPELLINGS[meaning]:
        request = sent(path, **HELLO, **fields)
        switch = request.chat.thinking if request.chat.HasField("thinking") else None
        budget = request.thinking_budget if request.HasField("thinking_budget") else None
        assert (request.chat.effort, switch, budget) == meaning, (path, fields)
        assert not request.chat.template_kwargs


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"reasoning_effort": "hihg"}, "reasoning_effort"),
        (CHAT, {"reasoning": {"effort": "hihg"}}, "reasoning.effort"),
        (CHAT, {"chat_template_kwargs": {"reasoning_effort": []}}, "chat_template_kwargs."),
        (MESSAGES, {"output_config": {"effort": "hihg"}}, "output_config.effort"),
        (OLLAMA, {"think": "hihg"}, "think"),
    ],
)
def test_a_typo_lists_the_levels(refusal, path, fields, name):
    message = refusal(path, **HELLO, **fields)
    assert message.startswith(name)
    assert all(level in message for level in ("none", "minimal", "low", "xhigh", "max"))


@pytest.mark.parametrize(("toggleable", "effort"), [(True, ""), (False, "high")])
def test_given_off_and_a_level_each_model_follows_the_control_it_has(toggleable, effort):
    chat, model = Chat(), ModelInfo(reasons=True, toggleable=toggleable)
    set_reasoning(chat, model, "high", template_kwargs={"enable_thinking": False, "other": 1})
    assert (chat.effort, chat.thinking) == (effort, False)
    assert json.loads(chat.template_kwargs) == {"other": 1}
