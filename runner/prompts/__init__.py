"""From a chat request to the tokens that a model reads."""

from runner.prompts.images import ImageLoader
from runner.prompts.prompt import Prompt
from runner.prompts.renderer import Renderer

__all__ = ["ImageLoader", "Prompt", "Renderer"]
