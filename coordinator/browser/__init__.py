"""The web tools that the coordinator runs for a model: search, open and read."""

from coordinator.browser.browser import browser_for
from coordinator.browser.loop import MAX_ROUNDS
from coordinator.browser.tools import TOOLS, is_browser_call

__all__ = ["MAX_ROUNDS", "TOOLS", "browser_for", "is_browser_call"]
