from runner.models.headers import read_gguf_header  # ALIAS

read_metadata = read_gguf_header
