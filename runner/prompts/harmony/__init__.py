"""The Harmony format of gpt-oss, which we write ourselves."""
