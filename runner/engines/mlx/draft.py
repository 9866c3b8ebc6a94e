"""A draft model's weights, and its share of the memory."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runner.engines.interface import EngineSettings
from runner.engines.mlx.limits import choose_limits
from runner.engines.mlx.model import MlxModel, checked_config, explaining_failure
from runner.engines.mlx.state import CacheSize
from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.engines.tokenizer import Tokenizer, check_draft_vocabulary
from runner.errors import RunnerError

_CURE = "choose a smaller draft, or go without --draft"


class DraftFolder(NamedTuple):
    path: Path
    tokenizer: Tokenizer

    def load(
        self, settings: EngineSettings, size: CacheSize, trained_context: int, spare: int
    ) -> tuple[MlxModel, EngineSettings, EngineSettings]:
        """The draft, its settings, and the model's. Both caches can hold the same tokens."""
        choose_limits(settings, size, trained_context, spare)  # if the model does not fit, say that
        refusal = f"the draft {self.path} does not fit beside the model"
        if (weights := sum(f.stat().st_size for f in self.path.glob("*.safetensors"))) > spare:
            raise RunnerError(
                f"{refusal}: it needs {weights / 1e6:,.1f} MB, and {spare / 1e6:,.1f} MB is "
                f"available; {_CURE}"
            )
        draft = MlxModel(self.path)
        own = draft.cache_size
        both = CacheSize(size.fixed + own.fixed, size.per_token + own.per_token)
        try:
            limits = choose_limits(
                settings, both, trained_context, max(0, spare - draft.weight_bytes)
            )
        except RunnerError as error:
            raise RunnerError(f"{refusal} ({error}): {_CURE}") from None
        share = limits.cache_bytes * own.at(limits.context) // both.at(limits.context)
        context = min(limits.context, draft.trained_context)
        return (
            draft,
            EngineSettings(limits.slots, context, cache_bytes=share, speculate=False),
            replace(settings, **limits._replace(cache_bytes=limits.cache_bytes - share)._asdict()),
        )


def inspect_draft(path: Path, settings: EngineSettings) -> DraftFolder | None:
    """It reads no weights, so a refusal comes before the model's long load."""
    if not (draft := settings.draft) or not settings.speculate:
        return None
    if not (isinstance(draft, Path) and draft.is_dir()):
        raise RunnerError(
            f"MLX cannot draft with {draft}: give --draft a small model in safetensors, or use "
            "--engine llamacpp for a GGUF and for MTP and EAGLE-3 heads"
        )
    for folder in (path, draft):
        with explaining_failure(folder):
            checked_config(folder)
    check_draft_vocabulary(draft, own := MlxTokenizer(draft), MlxTokenizer(path))
    return DraftFolder(draft, own)
