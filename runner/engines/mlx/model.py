"""Loading a model's weights, and learning its shape by running it."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.utils import tree_flatten

from runner.engines.mlx.device import on_cpu, work_clock
from runner.engines.mlx.library import (
    PromptProcessingBatch,
    load_config,
    load_model,
    make_prompt_cache,
)
from runner.engines.mlx.state import Footprint, State
from runner.errors import RunnerError

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 32_768  # recurrent models have no limit of their own
_ENCODERS = ("bert", "mpnet")
_USE_GGUF = "serve a GGUF of it with --engine llamacpp"


class Model:
    """Called as mlx-lm's models are, but its logits are float32 whatever the weights' type."""

    def __init__(self, path: Path) -> None:
        try:
            config = _checked_config(path)
            self._network, _ = load_model(path, lazy=True, trust_remote_code=False)
            if on_cpu():
                _suit_cpu(self._network)
            weights = list(dict(tree_flatten(self._network.parameters())).values())
            mx.eval(weights)
            self.weight_bytes = sum(weight.nbytes for weight in weights)
            text = config | (config.get("text_config") or {})
            lengths = (int(text[key]) for key in _CONTEXT_KEYS if text.get(key))
            self.trained_context = next(lengths, _UNSTATED_CONTEXT)
            self._measure(path)
        except RunnerError:
            raise
        except Exception as error:  # mlx-lm raises whatever a bad file happens to cause
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(".: ")
            raise RunnerError(
                f"MLX cannot load {path} ({cause}): download it again, or {_USE_GGUF}"
            ) from error

    def __call__(self, inputs: mx.array, cache: list[Any]) -> mx.array:
        logits: mx.array = self._network(inputs, cache=cache)
        return logits.astype(mx.float32)

    def new_state(self) -> State:
        return State(make_prompt_cache(self._network))

    def extend(self, state: State, tokens: list[int]) -> mx.array:
        """Add tokens to one sequence. Their logits cost nothing unless they are used."""
        logits = self(mx.array([tokens]), state.layers)[0]
        state.length += len(tokens)
        return logits

    def read(self, states: list[State], pieces: list[list[int]]) -> None:
        """Add a piece of prompt to each of some sequences, in one pass, and wait for it."""
        if len(states) == 1:
            self.extend(states[0], pieces[0])
        else:
            batch = PromptProcessingBatch(
                self, list(range(len(states))), [s.layers for s in states]
            )
            batch.prompt(pieces)
            for row, (state, piece) in enumerate(zip(states, pieces, strict=True)):
                state.layers = batch.extract_cache(row)
                state.length += len(piece)
                state.detach()
        for state in states:
            state.evaluate()

    def _measure(self, path: Path) -> None:
        state = self.new_state()
        if not state.can_batch:
            raise RunnerError(f"mlx-lm cannot batch requests for {path}: {_USE_GGUF}")
        for _ in range(2):  # the first pass also compiles kernels
            start = work_clock()
            logits = self.extend(state, [0])
            mx.eval(logits)
            self.token_seconds = work_clock() - start
        if mx.isnan(logits).any().item():
            raise FloatingPointError("its weights give NaN")
        self.vocabulary = logits.shape[-1]
        self.footprint = Footprint.of(state)


def _suit_cpu(network: Any) -> None:
    for layer in network.modules():
        if isinstance(layer, Linear | Embedding):
            # The same matrix, stored by columns: OpenBLAS then need not repack it for one token.
            layer.weight = mx.contiguous(layer.weight.T).T
    network.set_dtype(mx.float32)  # half precision is emulated
    # Fusing gains nothing here. It would run a C++ compiler in the middle of replies, and load
    # the results from a temporary folder that all processes share.
    mx.disable_compile()


def _checked_config(path: Path) -> dict[str, Any]:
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
