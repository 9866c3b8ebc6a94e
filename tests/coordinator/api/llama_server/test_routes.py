"""llama-server's small routes, and the model that they mean."""

import pytest

from tests.support.clients import openai_client
from tests.support.fake_worker import ScriptedWorker
from tests.support.models import ANSWER, SCRIPTED, chat_body

TEXT = "Größe <|im_end|> 灯台\n"


def test_openais_routes_answer_without_v1(scripted):
    client = openai_client(scripted().url).copy(base_url=scripted().url)
    assert client.chat.completions.create(**chat_body("think")).choices[0].message.content == ANSWER
    assert "think" in [model.id for model in client.models.list()]
    think = client.models.retrieve("think")
    assert think.meta["n_ctx"] == think.context_length
    response = client.responses.create(model="think", input="Hello", temperature=0)
    assert client.responses.retrieve(response.id).output_text == ANSWER
    assert scripted().http.get("/lora-adapters").json() == []


def test_health_needs_no_key(tuned_coordinator):
    response = tuned_coordinator.http.get("/v1/health", headers={"Authorization": "Bearer no"})
    assert response.json() == {"status": "ok"}


def test_tokens_and_their_pieces_give_the_text_back(scripted, engine_name):
    def post(path, **body):
        response = scripted(engine_name).http.post(path, json={"model": "think", **body})
        assert response.status_code == 200, response.text
        return response.json()

    def spelled(tokens):
        pieces = [each["piece"] for each in tokens]
        return b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces).decode()

    tokens = post("/tokenize", content=TEXT, with_pieces=True)["tokens"]
    ids = [each["id"] for each in tokens]
    assert spelled(tokens) == post("/detokenize", tokens=ids)["content"] == TEXT
    assert {type(each["piece"]) for each in tokens} == {str, list}
    assert post("/tokenize", content=[ids[0], TEXT])["tokens"] == [ids[0], *ids]
    plain = post("/tokenize", content=TEXT, with_pieces=True, parse_special=False)["tokens"]
    assert (spelled(plain), len(plain) > len(tokens)) == (TEXT, True)
    assert post("/detokenize", tokens=[]) == {"content": ""}

    chat = chat_body("think")
    tokens = post("/tokenize", **chat, with_pieces=True)["tokens"]
    assert spelled(tokens) == post("/apply-template", **chat)["prompt"]
    assert post("/chat/completions/input_tokens", **chat)["input_tokens"] == len(tokens)


def test_a_token_outside_the_vocabulary_has_no_text(scripted):
    response = scripted().http.post("/detokenize", json={"model": "think", "tokens": [10**6]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tokens")


def test_props(scripted):
    props = scripted().http.get("/props", params={"model": "think"}).json()
    settings = props["default_generation_settings"]
    assert settings["n_ctx"] == scripted().http.get("/models/think").json()["context_length"]
    assert settings["params"].keys() >= {"temperature", "top_k", "repeat_penalty", "n_predict"}
    assert props["chat_template"] == (SCRIPTED / "think.jinja").read_text()
    assert (props["model_alias"], props["eos_token"]) == ("think", "<|im_end|>")
    assert (props["total_slots"] > 0, props["is_sleeping"]) == (True, False)
    assert scripted().http.get("/props").status_code == 200


@pytest.mark.parametrize("name", [None, "gpt-3.5-turbo"])
def test_any_name_means_the_only_model_that_suits(coordinator, worker, name):
    def ask(path="/completion"):
        body = {"model": name, "prompt": "a", "input_prefix": "", "input_suffix": ""}
        return coordinator.http.post(path, json=body).json()

    with ScriptedWorker(coordinator, embedding_size=8):
        coordinator.wait_for(lambda: ask().get("model") == worker.model, "earlier workers to leave")
        assert len(ask()["tutti"]["warnings"]) == bool(name)
        with ScriptedWorker(coordinator, infills=True) as coder:
            assert ask("/infill")["model"] == coder.model
            assert coder.model in ask()["error"]["message"]
