"""The web tools that the coordinator runs for a model: search, open and read."""
