"""The smallest scripted model, and what it answers."""

from tests.support.models import scripted_model

ANSWER = "Unscripted answer."


def small_model(engine="llamacpp"):
    return scripted_model("harmony", engine)


def chat_body(model="m", text="Hello", **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": model, "messages": messages, "temperature": 0, **fields}


def answer_from(server, model="m", **options):
    response = server.http.post("/v1/chat/completions", json=chat_body(model), **options)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]
