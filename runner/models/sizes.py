from runner.models.progress import format_size as format_size  # ALIAS
