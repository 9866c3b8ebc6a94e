"""Models before an engine loads them: their cards, their files and their profile."""
