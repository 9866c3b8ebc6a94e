EXTRAS ?= auto
JOBS ?= 4
BIN := .venv/bin

.PHONY: run setup test lint proto bench

run: .venv/.installed
	@exec $(BIN)/runner $(or $(ARGS),--ask "What is the capital of France?")

setup: | $(BIN)/pip
	@$(BIN)/python scripts/bootstrap.py $(EXTRAS)
	@touch .venv/.installed

test: .venv/.developing
	@scripts/test-tools.sh
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_proto.py --check

proto: .venv/.developing
	$(BIN)/python scripts/generate_proto.py

bench: .venv/.developing
	$(BIN)/python -m benchmarks.peers $(ARGS)

$(BIN)/pip:
	@python=$$(scripts/find-python.sh "$(PYTHON)") && "$$python" -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	@$(MAKE) --no-print-directory setup

.venv/.developing: pyproject.toml | $(BIN)/pip
	@$(MAKE) --no-print-directory setup EXTRAS="mlx llamacpp dev"
	@touch $@
