"""Tutti beside llama-server, mlx_lm.server and sglang-router. See docs/performance.md."""
