"""One loaded model's requests: admission, scheduling, guards and grammars, for any engine."""
