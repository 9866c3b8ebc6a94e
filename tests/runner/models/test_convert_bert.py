import json

import pytest

from runner.errors import RunnerError
from runner.models.files import fetch, stored_path
from runner.models.resolve import resolve_profile
from tests.support.models import MINILM


def test_converted_minilm_is_an_embedding_model(spec):
    """The engine's tests hold its vectors to the original's."""
    assert resolve_profile(fetch(spec(MINILM))).embedding_size == 384


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by max"),
        ("1_Pooling/config.json", {}, "how its embeddings are pooled"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "adds a Dense layer"),
    ],
)
def test_an_embedder_that_would_give_other_vectors_is_refused(spec, tmp_path, name, content, words):
    original = stored_path(spec(MINILM))
    (tmp_path / "1_Pooling").mkdir()
    for file in original.rglob("*.*"):
        if (relative := str(file.relative_to(original))) != name:
            (tmp_path / relative).symlink_to(file)
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(RunnerError, match=words):
        fetch(spec(tmp_path))
