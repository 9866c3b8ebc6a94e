"""From a request to its updates, for any engine: validation, parsing, stops and guided decoding."""
