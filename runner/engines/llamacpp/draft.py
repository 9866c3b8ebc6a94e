"""What `--draft` names, whether it suits the model, and what it adds to the model's memory."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import llama_cpp

from runner.engines.interface import MTP, EngineSettings
from runner.engines.llamacpp.footprint import Footprint
from runner.engines.llamacpp.head import KEPT_STATES
from runner.engines.llamacpp.limits import BATCH_SIZE, Limits, plan_memory
from runner.engines.llamacpp.model import footprint, inspected, measure, metadata
from runner.engines.llamacpp.offload import MemoryBudget, Placement
from runner.engines.llamacpp.tokenizer import LlamaTokenizer
from runner.engines.tokenizer import check_draft_vocabulary
from runner.errors import RunnerError

_ROLLBACK = 3  # each takes another recurrent state for every sequence
# In the pinned release, only these hand out their layers' inputs. Any other would abort.
_EAGLE_TARGETS = frozenset(
    """bailingmoe3 clover_moe deepseek4 deepseek41 flint gemma4 gpt-oss granite granite_swa
    granitehybrid graniteswitch hunyuan_vl k2-horizon lfm2 lfm3 llama maion-coder mimo2 minimax-01
    minimax-m2 minimax-m3 mistral-large4 muse-glimmer muse-spark nanbeige nemotron_h qwen3 qwen35
    qwen35moe qwen3moe qwen3next qwen3vl qwen4exp ricursive sensenova_u1 zaya1""".split()  # noqa: SIM905
)
# Likewise, only these keep earlier recurrent states.
_ROLLING_BACK = frozenset(
    """bailingmoe3 clover_moe deepseek4 deepseek41 glm5-next inkling2
    inkling2_loop kimi-k3 kimi-k31 lfm2 lfm2moe lfm3 nemotron_h nemotron_h_moe
    qwen35 qwen35moe qwen4exp""".split()  # noqa: SIM905
)
_OTHER_HEADS = ("dflash", "gemma4-assistant")


class DraftFile(NamedTuple):
    kind: Literal["model", "mtp", "eagle3"]
    path: Path | None  # None for the model's own layers
    size: Footprint
    hidden: tuple[int, ...] = ()  # as in `Limits`
    rollback: int = 0

    def on_gpu(self, settings: EngineSettings, memory: MemoryBudget) -> bool:
        """It lies whole on the first GPU here, and never on a shard."""
        return bool(memory.local) and settings.gpu_layers != 0

    def plan_memory(
        self, settings: EngineSettings, model: Footprint, memory: MemoryBudget
    ) -> tuple[Limits, Placement]:
        """Its cache has as many cells and sequences as the model's, from the same budget."""
        plan_memory(settings, model, memory)  # if the model does not fit alone, say that
        weights, on_gpu = self.size.file_bytes, self.on_gpu(settings, memory)
        free = min(memory.local[0] if on_gpu else memory.host, memory.total - model.file_bytes)
        refusal = f"the draft {self.path or MTP} does not fit beside the model"
        cure = "choose a smaller draft, or go without --draft"
        if weights > max(free, 0):
            raise RunnerError(
                f"{refusal}: it needs {weights / 1e6:,.1f} MB, and {max(free, 0) / 1e6:,.1f} MB "
                f"is available; {cure}"
            )
        both = replace(
            model,
            per_token=model.per_token + self.size.per_token,
            per_sequence=model.per_sequence * (1 + self.rollback) + self.size.per_sequence,
        )
        left = memory.less(weights) if on_gpu else replace(memory, host=memory.host - weights)
        try:
            limits, placement = plan_memory(settings, both, left)
        except RunnerError as error:
            raise RunnerError(f"{refusal} ({error}): {cure}") from None
        return limits._replace(hidden=self.hidden, rollback=self.rollback), placement

    def limits(self, model: Footprint, limits: Limits) -> Limits:
        """Its own, from those that were planned for both."""
        trained = self.size.trained_context if self.kind == "model" else 0
        context = min(limits.context, trained or limits.context)
        share = self.size.per_sequence / max(1, model.per_sequence + self.size.per_sequence)
        return Limits(
            limits.slots,
            context,
            min(limits.cells, context * limits.sequences),
            limits.sequences,
            int(limits.checkpoint_bytes * share),
            min(limits.batch_size, BATCH_SIZE),
        )


def inspect_draft(draft: Path | Literal["mtp"], path: Path, model: Footprint) -> DraftFile:
    """It reads no weights, so a refusal comes before the model's long load."""
    if model.embedding:
        raise RunnerError(f"{path} generates no text, so it has no use for --draft: leave that out")
    with inspected(path) as target:
        can = metadata(target, "general.architecture") in _ROLLING_BACK
        rollback = _ROLLBACK if can and llama_cpp.llama_model_is_hybrid(target) else 0
        if isinstance(draft, Path):
            return _inspect_file(draft, path, target)._replace(rollback=rollback)
        if not model.mtp_per_token:
            raise RunnerError(
                f"{path} has no MTP layers for `--draft mtp`: use a GGUF that kept them, or give "
                "--draft the file of an MTP head or a draft model"
            )
        size = Footprint((), 0, 0, model.mtp_per_token, 0, model.trained_context)
        return _head("mtp", None, size, target)._replace(rollback=rollback)


def _inspect_file(draft: Path, path: Path, target: int) -> DraftFile:
    with inspected(draft) as weights:
        architecture = metadata(weights, "general.architecture")
        if architecture in _OTHER_HEADS:
            raise RunnerError(
                f"the draft {draft} is a {architecture} head, which Tutti does not run: use a "
                "draft model, an MTP head or an EAGLE-3 head"
            )
        check_draft_vocabulary(draft, LlamaTokenizer(weights), LlamaTokenizer(target))
        size = footprint(draft, weights)
        if architecture == "eagle3":
            count = llama_cpp.llama_model_target_layer_ids_n(weights)
            layers = tuple(llama_cpp.llama_model_target_layer_ids(weights)[:count])
            file = _head("eagle3", draft, size, target, layers)
            reason = _eagle_misfit(file, weights, target)
        elif size.mtp_per_token and not size.layers[0].dense:
            file = _head("mtp", draft, replace(size, per_token=size.mtp_per_token), target)
            reason = _mtp_misfit(weights, target)
        elif measure(draft).embedding:
            raise RunnerError(f"the draft {draft} generates no text: name a small chat model")
        else:
            return DraftFile("model", draft, size)
        if reason:
            raise RunnerError(
                f"the head {draft} does not suit {path} ({reason}): give --draft a head that was "
                "trained for this model, or a draft model"
            )
        return file


def _head(
    kind: Literal["mtp", "eagle3"],
    path: Path | None,
    size: Footprint,
    target: int,
    layers: tuple[int, ...] = (),
) -> DraftFile:
    layers = layers or (llama_cpp.llama_model_n_layer(target),)
    states = KEPT_STATES * len(layers) * llama_cpp.llama_model_n_embd_out(target) * 4
    return DraftFile(kind, path, replace(size, per_sequence=states), layers)


def _mtp_misfit(weights: int, target: int) -> str:
    theirs, ours = (metadata(model, "general.architecture") for model in (weights, target))
    if theirs != ours:
        return f"it is for {theirs}, and the model is {ours}"
    return _width_misfit(llama_cpp.llama_model_n_embd_out(weights), target)


def _eagle_misfit(file: DraftFile, weights: int, target: int) -> str:
    if (architecture := metadata(target, "general.architecture")) not in _EAGLE_TARGETS:
        return f"llama.cpp gives no hidden states of a {architecture} model"
    layers = llama_cpp.llama_model_n_layer(target)
    if outside := [layer for layer in file.hidden if not 0 <= layer <= layers]:
        return f"it reads layer {outside[0]}, and the model has {layers}"
    width = int(metadata(weights, "eagle3.target_hidden_size"))
    borrows = file.size.tied or not file.size.has_embeddings
    own_width = llama_cpp.llama_model_n_embd(weights) if borrows else width
    sizes = {
        llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(m))
        for m in (weights, target)
    }
    if len(sizes) > 1:
        return "their vocabularies differ in size"
    return _width_misfit(width, target) or _width_misfit(own_width, target)


def _width_misfit(width: int, target: int) -> str:
    ours = llama_cpp.llama_model_n_embd_out(target)
    return f"it takes states of width {width}, and the model's have {ours}" if width != ours else ""
