"""Byte counts as model pages state them, in powers of ten."""

GB = 10**9


def format_size(size: float) -> str:
    return f"{size / GB:.1f} GB" if size >= GB else f"{size / 10**6:.0f} MB"
