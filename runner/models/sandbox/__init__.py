"""The only place where a model's chat template is run."""

from runner.models.sandbox.host import SANDBOX, Overrun, Sandbox, TemplateFailed

__all__ = ["SANDBOX", "Overrun", "Sandbox", "TemplateFailed"]
