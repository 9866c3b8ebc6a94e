"""SmolVLM's architecture, with random weights."""

import json
from contextlib import closing

import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from runner.engines import load_engine
from runner.engines.interface import Chunk, EngineSettings, Image, StepPlan
from runner.errors import RunnerError
from runner.models.files import fetch, local_files
from runner.models.fit import memory_need
from runner.models.profile import Profile

WIDTH, PATCH, SIDE = 32, 4, 16
VISION = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": PATCH,
    "image_size": SIDE,
}
PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 2 * SIDE}}
EMBEDDINGS, LAYER = "model.vision_model.embeddings.", "model.vision_model.encoder.layers.0."
CONNECTOR = "model.connector.modality_projection.proj.weight"


@pytest.fixture
def weights(folder):
    """Makes the folder's Llama the text model of an Idefics3."""
    text = json.loads((folder / "config.json").read_text())
    text["vocab_size"] += 2
    config = {"model_type": "idefics3", "text_config": text, "vision_config": VISION}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<fake_token_around_image>", "<global-img>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    layers = {f"{LAYER}self_attn.{p}_proj": (WIDTH, WIDTH) for p in ("q", "k", "v", "out")} | {
        f"{LAYER}layer_norm1": (WIDTH,),
        f"{LAYER}layer_norm2": (WIDTH,),
        f"{LAYER}mlp.fc1": (48, WIDTH),
        f"{LAYER}mlp.fc2": (WIDTH, 48),
        f"{EMBEDDINGS}patch_embedding": (WIDTH, 3, PATCH, PATCH),
        "model.vision_model.post_layernorm": (WIDTH,),
    }
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes[f"{EMBEDDINGS}position_embedding.weight"] = (16, WIDTH)
    shapes[CONNECTOR] = (text["hidden_size"], 4 * WIDTH)
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.3, s).astype(np.float32) for name, s in shapes.items()}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor = np.pad(tensor, [(0, 2), (0, 0)])
        tensors[name.replace("model.", "model.text_model.")] = tensor
    save_file(tensors, folder / "model.safetensors")
    return tensors


def encode(weights, pixels):
    """SigLIP, then a pixel shuffle and a projection."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].reshape(-1, x.shape[-1]).T + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    patches = (pixels / 127.5 - 1).reshape(4, PATCH, 4, PATCH, 3).transpose(0, 2, 4, 1, 3)
    x = linear(f"{EMBEDDINGS}patch_embedding", patches.reshape(16, -1))
    x += weights[f"{EMBEDDINGS}position_embedding.weight"]
    normed = norm(f"{LAYER}layer_norm1", x)
    q, k, v = (
        linear(f"{LAYER}self_attn.{p}_proj", normed).reshape(16, 2, -1).swapaxes(0, 1)
        for p in "qkv"
    )
    scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(WIDTH / 2))
    mixed = scores / scores.sum(-1, keepdims=True) @ v
    x += linear(f"{LAYER}self_attn.out_proj", mixed.swapaxes(0, 1).reshape(16, -1))
    h = linear(f"{LAYER}mlp.fc1", norm(f"{LAYER}layer_norm2", x))
    x += linear(f"{LAYER}mlp.fc2", h / 2 * (1 + np.tanh(0.797885 * (h + 0.044715 * h**3))))
    x = norm("model.vision_model.post_layernorm", x)
    return x.reshape(2, 2, 2, 2, WIDTH).swapaxes(1, 2).reshape(4, -1) @ weights[CONNECTOR].T


@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_a_converted_projector_encodes_each_tile_as_the_original(spec, folder, weights, quant):
    files = fetch(spec(f"{folder}{quant}"))
    pixels = np.random.default_rng(1).integers(0, 256, (2 * SIDE, 2 * SIDE, 3), np.uint8)
    settings = EngineSettings(threads=1, slots=1, context=512, projector=files.projector)
    with closing(load_engine("llamacpp", files.path, settings)) as engine:
        tokens, spans = engine.vision.tokenize(Image(pixels, b"image"))
        assert len(spans) == 5  # four tiles, and an overview
        assert len(engine.vision.tokenize(Image(pixels, b"low", low_detail=True))[1]) == 1
        for number, span in enumerate(spans[:4]):
            assert not engine.execute(
                StepPlan([Chunk(0, 0, tokens[span.start : span.end], 0, span)])
            )
            engine.free(0)
            row, column = (SIDE * index for index in divmod(number, 2))
            expected = encode(weights, pixels[row:, column:][:SIDE, :SIDE])
            found = mtmd.mtmd_get_output_embd(engine.vision._context)[: expected.size]
            assert np.linalg.norm(found - expected.ravel()) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_a_repo_sees_on_both_engines(hub, spec, folder, weights, engine_name, name):
    (folder / "preprocessor_config.json").unlink()
    nested = {"image_processor": PROCESSOR}
    (folder / name).write_text(json.dumps(PROCESSOR if name.startswith("pre") else nested))
    hub.publish("me/m", folder)
    files = fetch(spec("me/m", engine_name))
    assert files.describe(Profile()).vision and name in hub.downloaded
    assert files == local_files(spec("me/m", engine_name))
    assert bool(files.projector) == (engine_name == "llamacpp")


def test_a_lost_projector_is_converted_again_and_counts_meanwhile(spec, folder, weights):
    files = fetch(spec(folder))
    need = memory_need(spec(folder))
    size = files.projector.stat().st_size
    files.projector.unlink()
    assert local_files(spec(folder)) is None
    assert need - memory_need(spec(folder)) < size / 2
    assert fetch(spec(folder)) == files


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vision_config": {"hidden_act": "relu"}}, "encoder's activation is relu"),
        ({"text_config": {"model_type": "gemma"}}, "text model's architecture is gemma"),
        (None, "has no preprocessor_config.json"),
    ],
)
def test_what_would_not_see_is_refused_before_its_weights_come(
    hub, spec, folder, weights, changes, words
):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | (changes or {})))
    if not changes:
        (folder / "preprocessor_config.json").unlink()
    hub.publish("me/m", folder)
    with pytest.raises(RunnerError, match=words):
        fetch(spec("me/m"))
    assert "model.safetensors" not in hub.downloaded
