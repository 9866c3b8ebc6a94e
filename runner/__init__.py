"""A node: models, prompts, generation and the engines that run them."""
