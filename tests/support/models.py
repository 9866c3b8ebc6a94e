"""The models that tests run on."""

import hashlib
import json
import shutil
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.scripted import build

ROOT = Path(__file__).resolve().parents[2]
SCRIPTED = ROOT / "tests" / "scripted"
ENGINES = ("llamacpp", "mlx")
FORMATS = tuple(build.FORMATS)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

CASES = json.loads((SCRIPTED / "cases.json").read_text())
LONG = json.loads((SCRIPTED / "long.json").read_text())
REQUESTS = json.loads((SCRIPTED / "requests.json").read_text())


def scripted_model(format_name, engine, scripts=CASES):
    """Return the path of a model that says `scripts`, building it once for each content."""
    scripts = [script for script in scripts if script["format"] == format_name]
    digest = hashlib.sha256(json.dumps(scripts).encode() + _builder()).hexdigest()[:16]
    folder = ROOT / ".cache" / "scripted" / digest
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            build.build(scripts, format_name, draft / format_name)
            draft.rename(folder)
    return folder / (f"{format_name}.gguf" if engine == "llamacpp" else format_name)


def script_lengths(format_name, scripts=CASES):
    """Each script's length in tokens, by its id."""
    return json.loads((scripted_model(format_name, "mlx", scripts) / "lengths.json").read_text())


@cache
def _builder():
    return b"".join(
        p.read_bytes() for p in [SCRIPTED / "build.py", *sorted(SCRIPTED.glob("*.jinja"))]
    )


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
