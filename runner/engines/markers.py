from runner.engines.tokenizer import marker_pattern as marker_pattern  # ALIAS
