"""What both ends of a ggml RPC connection need."""

import llama_cpp

from runner.errors import RunnerError


def require_rpc() -> None:
    if not llama_cpp.llama_supports_rpc():
        raise RunnerError(
            "this build of llama.cpp cannot split models: run `make setup`, or reinstall "
            'llama-cpp-python with CMAKE_ARGS="-DGGML_RPC=ON"'
        )
