"""What a run is asked for, and the programs and weights that it takes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.peers import install
from tests.support.models import LONG, SMOLLM, scripted_model


@dataclass(frozen=True)
class Setup:
    """Each property installs its part when first read."""

    threads: int
    quant: str
    seed: int
    smoke: bool
    own_llama_server: Path | None
    llama_flags: tuple[str, ...]

    def size(self, full: int) -> int:
        return max(2, full // 10) if self.smoke else full

    @cached_property
    def llama_server(self) -> Path:
        return self.own_llama_server or install.llama_server()

    @cached_property
    def gguf(self) -> Path:
        return install.gguf(SMOLLM, self.quant)

    @cached_property
    def draft_target(self) -> Path:
        return install.gguf("HuggingFaceTB/SmolLM2-1.7B-Instruct", self.quant)

    @cached_property
    def smollm3(self) -> Path:
        return install.gguf("HuggingFaceTB/SmolLM3-3B", "Q4_K_M")

    @cached_property
    def gpt_oss_shapes(self) -> Path:
        return install.gpt_oss_shapes()

    @cached_property
    def scripted(self) -> Path:
        return Path(scripted_model(LONG[0]["format"], "llamacpp", LONG))

    @cached_property
    def mlx_weights(self) -> Path:
        return install.mlx_weights()

    @cached_property
    def sglang_python(self) -> Path:
        return install.sglang_python()

    @cached_property
    def tokenizer(self) -> Path:
        return install.safetensors()
