"""Markdown as a tree of elements, which the page builds without ever parsing markup."""
