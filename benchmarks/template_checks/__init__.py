"""What `benchmarks/templates.py` asks of each chat template."""
