name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The build of llama.cpp is tuned to the processor, and runners differ.
      - id: processor
        run: echo "features=$(grep -m1 '^flags' /proc/cpuinfo | sha256sum | cut -c1-16)" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/tutti/wheels
            ~/.cache/huggingface
          key: linux-${{ steps.processor.outputs.features }}-${{ hashFiles('pyproject.toml', 'scripts/*') }}
      - run: make lint
      # Root, for network namespaces. HOME stays, so that the caches above are the ones used.
      - name: make test
        run: sudo env "PATH=$PATH" "HOME=$HOME" make test
      - name: Hand the caches back
        if: always()
        run: sudo chown -R "$USER" ~/.cache

  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/tutti/wheels
            ~/.cache/huggingface
          key: macos-${{ hashFiles('pyproject.toml', 'scripts/*') }}
      - run: make test ARGS='-m "not linux"'
        env:
          # A hosted Mac's virtual GPU lacks what llama.cpp's kernels need. MLX still uses it.
          GGML_METAL_DEVICES: "0"

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    defaults:
      run:
        working-directory: deploy
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make secrets
        run: |
          docker build -f docker/coordinator.Dockerfile -t tutti-coordinator ..
          (umask 077; set -C; docker run --rm -i --entrypoint python tutti-coordinator - < make_env.py > .env)
      - run: docker compose up --build --wait
      - name: Ask
        run: |
          curl --fail --retry 60 --retry-delay 5 --retry-all-errors http://127.0.0.1:8000/ready
          curl --fail-with-body http://127.0.0.1:8000/v1/chat/completions \
            -H "Authorization: Bearer $(sed -n 's/^API_KEY=//p' .env)" \
            -H 'Content-Type: application/json' \
            -d '{"model": "SmolLM2-135M-Instruct", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}'
      - if: failure()
        run: docker compose logs
