from runner.prompts.reasoning import split_opening as split_opening  # ALIAS
