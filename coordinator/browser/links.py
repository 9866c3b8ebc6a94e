"""gpt-oss's notation for links, `【3†words†example.org】`, in which pages are kept."""

import re
from urllib.parse import urlsplit

LINK = re.compile(r"【(\d+)†([^†】]*)(?:†[^†】]*)?】")
_LABEL = str.maketrans("【】†", "[]‡")


def escape_links(text: str) -> str:
    """A page's own text must not pass for a link."""
    return text.replace("†", "‡")


def link(number: int, words: str, host: str = "") -> str:
    label = " ".join(words.split()).translate(_LABEL)
    return f"【{number}†{label}†{host}】" if host else f"【{number}†{label}】"


def without_links(text: str) -> str:
    return LINK.sub(r"\2", text)


def host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").translate(_LABEL)
    except ValueError:
        return ""
