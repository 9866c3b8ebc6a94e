"""What a heavy request costs, and what it costs the others."""
