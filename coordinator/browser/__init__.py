"""The web tools that the coordinator runs for a model: search, open and read."""

from coordinator.browser.browser import Browser, browser_for
from coordinator.browser.definitions import MAX_ROUNDS, TOOLS, is_browser_call, tools_for
from coordinator.browser.results import Result, Source, Visit

__all__ = [
    "MAX_ROUNDS",
    "TOOLS",
    "Browser",
    "Result",
    "Source",
    "Visit",
    "browser_for",
    "is_browser_call",
    "tools_for",
]
