"""OpenAI's Chat Completions, Completions, Embeddings and Models, with other servers' options."""
