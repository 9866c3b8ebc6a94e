"""Generated bodies in every dialect: no 500, no lost worker, and no altered reply beside them."""

import json
import os
import random
from collections import Counter

import pytest

from tests.support.agents import Bystander
from tests.support.clients import DIALECTS

ROUNDS = int(os.environ.get("FUZZ_EXAMPLES", 10))
TEXTS = [
    *("Hello", "", " ", "\n", "\x00", "\ud83c", "é海🌊", "\\", '"', "{{ 7 * 7 }}", "%s", "a"),
    *("<think>", "</think>", "<tool_call>", "<|im_end|>", "<|end|>", "<|call|>", '{"a":'),
]
NAMES = ["f", "f", "g", "a.b", "python", "browser.search", "é <|end|>", "n" * 256]
KEYWORDS = [
    *({"pattern": p} for p in ("^a+$", "(a*)*b", "^[^\\0]\\b", "(", "(?=a)", "a{99999}")),
    *({"$ref": target} for target in ("#", "#/nowhere", "#/properties/a")),
    *({"enum": values} for values in ([], [1, "a", None], [[]], 7)),
    *({"minLength": bound} for bound in (2, -1, 10**9, "é" * 100)),
    *({"type": kind} for kind in ("integer", ["string", "null"], "nonesuch", 1)),
    *({"required": names} for names in (True, ["missing"], [1])),
    *({"not": {}}, {"uniqueItems": True}, {"minimum": 1e308}, {"format": "date"}, {"const": {}}),
]
OPTIONS = [
    *({"temperature": 2, "seed": 2**70}, {"top_k": 2**40}, {"top_p": 0}, {"min_p": 1}),
    *({"logit_bias": {"999999": 100}}, {"logit_bias": {"5": 100}}, {"thinking_token_budget": 1}),
    *({"n": 3}, {"logprobs": True, "top_logprobs": 20}, {"reasoning_effort": "none"}),
    *({"temperature": float("nan")}, {"loop_guard": {"max_period": 1, "min_tokens": 2}}),
]


class Bodies(random.Random):
    def text(self):
        [repeats] = self.choices([1, 50, 50_000], [150, 10, 1])
        return "".join(self.choices(TEXTS, k=self.randint(1, 3))) * repeats

    def schema(self, depth=3):
        schema = {"type": "string"}
        if depth and self.random() < 0.7:
            inner = self.schema(depth - 1)
            schema = self.choice(
                [
                    {"type": "object", "properties": {self.choice(["a", self.text()]): inner}},
                    {"type": "object", "patternProperties": {"^k": inner}},
                    {"type": "array", "items": inner},
                    {"anyOf": [inner] * self.randint(1, 3)},
                ]
            )
        extra = self.choice([{}, {}, {}, {"description": self.text()}, self.choice(KEYWORDS)])
        return schema | extra

    def turns(self, dialect):
        call_id, name = self.choice(["1", "2", self.text()]), self.choice(NAMES)
        arguments = self.choice([{"a": self.text()}, {}, self.text()])
        call, result = _call_and_result(dialect, call_id, name, arguments, self.text())
        plain = {
            "role": self.choice(["user", "user", "assistant", "system"]),
            "content": self.text(),
        }
        return self.choice(
            [[plain], [plain], [call, result], [call], [result], [call, *[result] * 30]]
        )

    def body(self, dialect, model):
        messages = [each for _ in range(self.randint(1, 4)) for each in self.turns(dialect.name)]
        body = {
            "model": model,
            "messages": messages,
            "max_tokens": 8,
            "stream": self.random() < 0.5,
        }
        if names := sorted(set(self.choices(NAMES, k=self.randint(0, 3)))):
            functions = [
                {"name": name, "parameters": self.schema(), "strict": self.choice([True, None])}
                for name in names
            ]
            body["tools"] = [{"type": "function", "function": each} for each in functions]
            if dialect.name != "ollama" and self.random() < 0.3:
                body["tool_choice"] = {"type": "function", "function": {"name": names[0]}}
        if self.random() < 0.3:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"schema": self.schema()},
            }
        if self.random() < 0.3:
            body["stop"] = [self.text()[:1024] for _ in range(self.choice([1, 64]))]
        return dialect.translate(body | self.choice([{}, self.choice(OPTIONS)]))


def _call_and_result(dialect, call_id, name, arguments, text):
    if dialect == "responses":
        call = {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
        return call, {"type": "function_call_output", "call_id": call_id, "output": text}
    if dialect == "messages":
        call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call_id, "content": text}
    return {"role": "assistant", "tool_calls": [call]}, result


@pytest.mark.parametrize("model", ["think", "harmony"])
def test_no_body_harms_the_worker_or_a_bystander(agent_runner, model):
    bodies, statuses, failed = Bodies(model), Counter(), []
    workers = {worker.pid for worker in agent_runner.workers()}
    with Bystander(agent_runner, model):
        for dialect in DIALECTS * ROUNDS:
            data = json.dumps(bodies.body(dialect, model))
            response = agent_runner.http.post(dialect.path, content=data)
            statuses[response.status_code] += 1
            last_line = response.text.rstrip().rpartition("\n")[2].removeprefix("data: ")
            broke = last_line.startswith(
                ('{"error"', '{"type":"error"', '{"type":"response.failed"')
            )
            # A stream that began with a keep-alive can only refuse by an event.
            refused = "x-tutti-node" not in response.headers and response.status_code < 500
            if response.status_code not in (200, 400, 413) or (broke and not refused):
                failed.append((dialect.path, data[:2000], response.text[-300:]))
    assert failed == []
    assert {worker.pid for worker in agent_runner.workers()} == workers != set()
    assert statuses[200] >= ROUNDS and statuses[400]
