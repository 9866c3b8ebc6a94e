"""A model card: what its author declares of a model, in one TOML file."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from runner.models.source import ModelSource, parse_source

CARD_VERSION = 1
OFF = "none"  # as a format or a parser: the model has none, whatever its vocabulary suggests
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
BUILTIN_TOOLS = ("web_search", "open_url", "extract_page")
POOLINGS = ("mean", "cls", "last", "rank")
RENDERERS = ("template", "harmony")

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Layers = Annotated[int, Meta(ge=0, lt=2**31)]
Text = Annotated[str, Meta(min_length=1)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Weights(Struct, frozen=True):
    """A SOURCE for each engine."""

    mlx: Text | None = None
    llamacpp: Text | None = None
    projector: Text | None = None  # for llama.cpp, in the place of the weights' own; or OFF


class Draft(Struct, frozen=True):
    """For each engine, the SOURCE of a draft model or head; or MTP, or OFF."""

    mlx: Text | None = None
    llamacpp: Text | None = None


class Engine(Struct, frozen=True, omit_defaults=True):
    """Named as the node's flags are."""

    slots: Count | None = None
    batch_size: Annotated[int, Meta(gt=0, le=65536)] | None = None
    threads: Count | None = None
    cache_memory: str | None = None
    speculate: bool = True
    gpu_layers: Layers | None = None
    cpu_moe: Layers | Literal["all"] | None = None
    flash_attention: bool | Literal["auto", "on", "off"] | None = None


class Sampling(Struct, frozen=True, omit_defaults=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None


class Reasoning(Struct, frozen=True):
    format: str | None = None
    toggleable: bool | None = None
    efforts: tuple[str, ...] | None = None
    default_effort: str | None = None
    budget: Count | None = None

    @property
    def ordered_efforts(self) -> tuple[str, ...] | None:
        """Lowest first. `none` is no level: `toggleable` says whether there is such a thing."""
        return self.efforts and tuple(level for level in EFFORTS[1:] if level in self.efforts)


class Tooling(Struct, frozen=True):
    format: str | None = None
    builtin_tools: tuple[Text, ...] | None = None


class Runtime(Struct, frozen=True):
    renderer: str | None = None
    parser: str | None = None


class Card(Struct, frozen=True):
    """None leaves a value to the model's own files and to its family."""

    version: int = CARD_VERSION
    name: str = ""
    extends: Text | None = None  # the built-in card whose values it starts from
    description: str = ""
    repo: Text | None = None  # the maker's own, which may suit neither engine
    rank: int = 0  # of the models on disk, a bare `runner` serves the highest
    memory_gb: Annotated[float, Meta(gt=0, lt=1e6)] | None = None
    parameters: Annotated[int, Meta(gt=0, lt=10**15)] | None = None  # in `repo`, unquantized
    pooling: str | None = None  # of an embedding or reranking model whose files state none
    context: Count | None = None
    stop_markers: tuple[Text, ...] | None = None
    system: str | None = None
    stop: tuple[Text, ...] | None = None
    max_tokens: Count | None = None
    template: Text | None = None  # Jinja, or the name of a format
    template_file: Text | None = None  # the reader puts its text in `template`
    weights: Weights = Weights()
    draft: Draft = Draft()
    engine: Engine = Engine()
    sampling: Sampling = Sampling()
    reasoning: Reasoning = Reasoning()
    tooling: Tooling = Tooling()
    runtime: Runtime = Runtime()

    def source_for(self, engine: str) -> ModelSource | None:
        text = getattr(self.weights, engine) or self.repo
        return parse_source(text) if text else None

    def draft_for(self, engine: str) -> ModelSource | None:
        text = getattr(self.draft, engine)
        return parse_source(text) if text and text != OFF else None

    @property
    def reasons(self) -> bool:
        return (self.reasoning.format or self.runtime.parser or OFF) != OFF
