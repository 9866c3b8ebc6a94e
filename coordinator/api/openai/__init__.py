"""OpenAI's Chat Completions, Completions, Embeddings and Models, and llama-server's additions."""
