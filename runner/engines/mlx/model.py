"""Loading a model's weights, and learning its shape by running it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.distributed import AllToShardedLinear, ShardedToAllLinear
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_config, load_model

from runner.engines.mlx import attention, idefics3
from runner.engines.mlx.device import on_cpu
from runner.engines.mlx.state import CacheSize, State
from runner.errors import RunnerError

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 32_768  # recurrent models have no limit of their own
_LOADED_AT_ONCE = 32  # tensors
_ENCODERS = ("bert", "mpnet")
_USE_GGUF = "serve a GGUF of it with --engine llamacpp"


class ImageEmbeddings(NamedTuple):
    vectors: mx.array  # one for each token
    positions: mx.array | None = None  # for M-RoPE: all tokens' times, rows and columns, from 0
    bidirectional: bool = False


class MlxModel:
    """Called as mlx-lm's models are, but its logits are float32 whatever the weights' type."""

    def __init__(
        self,
        path: Path,
        progress: Callable[[float], None] | None = None,
        group: mx.distributed.Group | None = None,
    ) -> None:
        """With a `group`, it holds this rank's part, and every rank must make the same passes."""
        with explaining_failure(path):
            self.config = checked_config(path)
            self.text_config = text = _text_config(self.config)
            self._network = _lazy_network(path, self.config)
            if group:
                _shard(self._network, path, group)
            if on_cpu():
                _suit_cpu(self._network)
            weights = list(dict(tree_flatten(self._network.parameters())).values())
            self.weight_bytes = sum(weight.nbytes for weight in weights)
            for start in range(0, len(weights), _LOADED_AT_ONCE):
                mx.eval(weights[start : start + _LOADED_AT_ONCE])
                if progress:
                    progress(min(1, (start + _LOADED_AT_ONCE) / len(weights)))
            lengths = (int(text[key]) for key in _CONTEXT_KEYS if text.get(key))
            self.trained_context = next(lengths, _UNSTATED_CONTEXT)
            self._measure(path)

    def __call__(self, inputs: mx.array, cache: list[Any]) -> mx.array:
        logits: mx.array = self._network(inputs, cache=cache)
        return logits.astype(mx.float32)

    def read_image(self, image: ImageEmbeddings, state: State) -> None:
        """Add an image or a tile to a sequence's layers, which must be its own."""
        count, layers = len(image.vectors), state.layers
        if image.positions is not None:
            layers = attention.shifted(layers, image.positions + state.shift)
            extent = int(image.positions.max()) + 1
            state.shifts = (*state.shifts, (state.length + count, state.shift + extent - count))
        if image.bidirectional:
            layers = attention.bidirectional(layers)
        # The ids choose only Gemma's per-layer inputs, which for an image are those of padding.
        ids, vectors = mx.zeros((1, count), mx.int32), image.vectors.astype(self.dtype)
        self._network(ids, cache=layers, input_embeddings=vectors[None])

    def use_mrope(self, section: Sequence[int]) -> None:
        attention.use_mrope(self._network, section)

    def new_state(self) -> State:
        return State(make_prompt_cache(self._network))

    def _measure(self, path: Path) -> None:
        state = self.new_state()
        if not state.can_batch:
            raise RunnerError(f"mlx-lm cannot batch requests for {path}: {_USE_GGUF}")
        logits = self._network(mx.array([[0]]), cache=state.layers)
        if mx.isnan(logits).any().item():
            raise FloatingPointError("its weights give NaN")
        self.vocabulary: int = logits.shape[-1]
        self.dtype: mx.Dtype = logits.dtype
        self.cache_size = CacheSize.of(state)


def check_splittable(path: Path, ranks: int) -> None:
    """It reads no weights."""
    with explaining_failure(path):
        config = checked_config(path)
        if not hasattr(_lazy_network(path, config), "shard"):
            raise RunnerError(
                f"mlx-lm cannot split a {config['model_type']} model: serve it on one machine, "
                f"or {_USE_GGUF}"
            )
        text = _text_config(config)
        heads = text.get("num_key_value_heads") or text.get("num_attention_heads")
        if heads and heads % ranks:
            counts = ", ".join(str(n) for n in range(1, heads + 1) if not heads % n)
            raise RunnerError(
                f"the {heads} KV heads of {path} do not divide among {ranks} machines: use as many "
                f"as divide them ({counts}), this one included, or {_USE_GGUF}"
            )


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except RunnerError:
        raise
    except Exception as error:  # mlx-lm raises whatever a bad file happens to cause
        raise RunnerError(
            f"MLX cannot load {path} ({one_line(error)}): download it again, or {_USE_GGUF}"
        ) from error


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(".: ")


def _lazy_network(path: Path, config: dict[str, Any]) -> Any:
    if config["model_type"] in idefics3.MODEL_TYPES:
        return idefics3.load_text_model(path, config)
    return load_model(path, lazy=True, trust_remote_code=False)[0]


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    return config | dict(config.get("text_config") or {})


def _shard(network: Any, path: Path, group: mx.distributed.Group) -> None:
    try:
        network.shard(group)
    except (ValueError, AssertionError) as error:  # a width, or its groups of quantized weights
        raise RunnerError(
            f"the matrices of {path} do not divide among {group.size()} machines "
            f"({one_line(error)}): use fewer, or {_USE_GGUF}"
        ) from error


def _suit_cpu(network: Any) -> None:
    for layer in network.modules():
        if isinstance(layer, Linear | AllToShardedLinear | ShardedToAllLinear | Embedding):
            # The same matrix, stored by columns: OpenBLAS then need not repack it for one token.
            layer.weight = mx.contiguous(layer.weight.T).T
    network.set_dtype(mx.float32)  # half precision is emulated
    # Fusing gains nothing here. It would run a C++ compiler in the middle of replies, and load
    # the results from a temporary folder that all processes share.
    mx.disable_compile()


def checked_config(path: Path) -> dict[str, Any]:
    if not (path / "config.json").is_file():
        raise RunnerError(
            f"{path} is not a folder with a config.json, which MLX needs: "
            "give it safetensors weights, or use --engine llamacpp for a GGUF"
        )
    config: dict[str, Any] = load_config(path)
    if config.get("model_file") is not None:
        raise RunnerError(f"{path} needs its own Python code, which is never run: {_USE_GGUF}")
    kind = str(config.get("model_type"))
    if (path / "modules.json").exists() or any(name in kind for name in _ENCODERS):
        raise RunnerError(f"{path} is an embedding model, which MLX does not serve: {_USE_GGUF}")
    return config
