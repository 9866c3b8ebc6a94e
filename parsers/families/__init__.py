"""Every family's declaration, by name. `detect` takes the first whose signs a template has."""

from parsers.families.calls import CALL_FORMATS
from parsers.families.reasoning import REASONING_FORMATS

__all__ = ["CALL_FORMATS", "REASONING_FORMATS"]
