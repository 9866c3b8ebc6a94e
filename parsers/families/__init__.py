"""One file for each way that models write reasoning and calls."""
