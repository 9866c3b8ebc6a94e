"""All that the runner knows of how a model behaves. Code reads this, never the model's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Profile:
    context: int = 4096  # what the model supports; an engine may offer less
    stop_markers: tuple[str, ...] = ()  # the text of each token that ends a turn
    sampling: Mapping[str, float] = field(default_factory=dict)  # by generation.proto's names
    system: str = ""  # for chats that bring no system message
    stop: tuple[str, ...] = ()  # strings that end a reply
    max_tokens: int | None = None  # for requests that set no limit

    reasoning_format: str | None = None  # a name in `parsers.REASONING_FORMATS`
    toggleable: bool = False
    efforts: tuple[str, ...] = ()  # the levels that the model tells apart, lowest first
    default_effort: str = "none"  # "none" if it does not think unless asked to
    thinking_budget: int | None = None

    call_format: str | None = None  # a name in `parsers.CALL_FORMATS`
    builtin_tools: tuple[str, ...] = ()

    renderer: str = "template"  # or "harmony"
    template: str = ""  # the model's own Jinja chat template
    tool_template: str = ""  # a second one, for requests that offer tools
    template_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token, eos_token, ...

    embedding_size: int = 0  # 0 for a model that does not embed
    reranks: bool = False
    rerank_template: str = ""

    origins: Mapping[str, str] = field(default_factory=dict, compare=False)  # by field name

    @property
    def generates(self) -> bool:
        return not (self.embedding_size or self.reranks)
