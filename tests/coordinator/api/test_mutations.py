"""A good body with one value replaced gets deeper than a random one, and still never gets a 500."""

import json
import os
import random

import pytest

SAMPLES = 4 * int(os.environ.get("FUZZ_EXAMPLES", 10))
ODD = [
    None,
    True,
    0,
    -1,
    1e-320,
    1e308,
    2**64,
    "",
    "\x00<|end|>\ud83c{{",
    [],
    [[]],
    {},
    {"$ref": "#"},
]

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["b"]}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
SAMPLING = {"temperature": 1, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 1}
SAMPLING |= {"logit_bias": {"1": 1}, "loop_guard": {"max_period": 8}, "thinking_token_budget": 2}
LOOP = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "n"},
    {
        "role": "assistant",
        "reasoning": "Hm",
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Done"},
]
BODIES = {
    "/v1/chat/completions": {
        "messages": LOOP,
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"messages": None, "enable_thinking": True},
        "logprobs": True,
        "top_logprobs": 2,
        "stop": ["x"],
        **SAMPLING,
    },
    "/v1/completions": {
        "prompt": [[1, 2], "Hi"],
        "logprobs": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "/completion": {
        "prompt": [[1, "Hi"], {"prompt_string": "Hi"}],
        "logit_bias": [[1, False], ["Hi", 1]],
        "samplers": ["top_k", "infill"],
        "grammar": "root ::= [a-z]+",
        "response_fields": ["timings/prompt_n"],
        **dict.fromkeys(("n_probs", "n_indent", "t_max_predict_ms", "min_tokens"), 1),
        **dict.fromkeys(("temperature", "top_p", "typical_p", "repeat_last_n"), 1),
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Done"}],
            },
        ],
        "tools": [{"name": "f", "description": "F.", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "stream": True,
    },
    "/api/generate": {"prompt": "Hi", "system": "Be brief.", "format": SCHEMA, "keep_alive": 1},
}


def mutations(value):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            for other in (*ODD, *mutations(child)):
                copy = value.copy()
                copy[key] = other
                yield copy


@pytest.mark.parametrize("path", BODIES)
def test_no_mutation_gets_a_500(scripted, path):
    def ask(body, model):
        limits = {"model": model, "max_tokens": 6, "options": {"num_predict": 6}}
        app = {"Origin": "app://test"}  # whose keep_alive is read, and unloads nothing
        return scripted().http.post(path, content=json.dumps(body | limits), headers=app)

    assert ask(BODIES[path], "harmony").status_code == 200
    cases = [(body, model) for body in mutations(BODIES[path]) for model in ("harmony", "think")]
    failed = []
    for body, model in random.Random(0).sample(cases, min(SAMPLES, len(cases))):
        response = ask(body, model)
        broke = response.status_code == 200 and '"error":' in response.text
        if broke or response.status_code not in (200, 400):
            failed.append((model, body, response.text[-300:]))
    assert failed == []
