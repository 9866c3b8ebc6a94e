"""The C functions of llama.cpp and ggml that llama-cpp-python does not bind, and their log.

These follow llama.h, ggml*.h and gguf.h of the pinned release. No other module binds any.
"""

import ctypes
import logging
import os
from collections import deque
from collections.abc import Iterable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp

_FOLDER = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(llama_cpp.__file__).with_name("lib"))
_PATH = next(path for suffix in ("so", "dylib") for path in _FOLDER.glob(f"libllama.{suffix}"))
_LIBRARY = ctypes.CDLL(str(_PATH))  # it also finds the symbols of the ggml libraries
# Each ordinary ctypes call gives up the GIL, and may wait 5 ms for it while another thread renders
# a prompt. Calls that are made for every token, and return at once, keep it.
_KEEPING_GIL = ctypes.PyDLL(str(_PATH))
KV_FULL = 1  # a status of `process`
_ERROR_LEVEL = 4
_GGUF_ARRAY = 9
_GGUF_INTEGERS: dict[int, Any] = {4: ctypes.c_uint32, 5: c_int32, 7: c_bool, 10: ctypes.c_uint64}

log = logging.getLogger(__name__)
_errors: deque[str] = deque(maxlen=64)


class LoadError(Exception):
    """llama.cpp could not make a model or a context. The message is its reason."""


def _bind(name: str, result: Any, *arguments: Any, library: ctypes.CDLL = _LIBRARY) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


def _bind_fast(name: str, result: Any, *arguments: Any) -> Any:
    return _bind(name, result, *arguments, library=_KEEPING_GIL)


class _GgufOptions(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class _ThreadPoolOptions(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("threads", c_int),
        ("priority", c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


batch_clear = _bind_fast("llama_batch_ext_clear", None, c_void_p)
batch_add = _bind_fast("llama_batch_ext_add_token", c_int32, c_void_p, c_int32, c_int32)
batch_set_position = _bind_fast(
    "llama_batch_ext_set_pos", c_bool, c_void_p, c_int32, POINTER(c_int32)
)
batch_set_output = _bind_fast(
    "llama_batch_ext_set_output_logits", c_bool, c_void_p, c_int32, c_bool
)
sequence_remove = _bind_fast("llama_memory_seq_rm", c_bool, c_void_p, c_int32, c_int32, c_int32)
process = _bind("llama_process", c_int32, c_void_p, c_int, c_void_p)
get_logits = _bind("llama_get_logits", c_void_p, c_void_p)

device_count = _bind("ggml_backend_dev_count", c_size_t)
device_at = _bind("ggml_backend_dev_get", c_void_p, c_size_t)
device_type = _bind("ggml_backend_dev_type", c_int, c_void_p)
device_description = _bind("ggml_backend_dev_description", c_char_p, c_void_p)
device_memory = _bind(
    "ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t)
)
device_backend = _bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
backend_name = _bind("ggml_backend_reg_name", c_char_p, c_void_p)
backend_device_count = _bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
backend_device_at = _bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
cpu_buffer_type = _bind("ggml_backend_cpu_buffer_type", c_void_p)
device_buffer_type = _bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
allocate_buffer = _bind("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)
free_buffer = _bind("ggml_backend_buffer_free", None, c_void_p)
attach_thread_pool = _bind("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)


# A build without RPC lacks these two, so they are bound when called.
def add_rpc_server(endpoint: str) -> int | None:
    backend: int | None = _bind("ggml_backend_rpc_add_server", c_void_p, c_char_p)(
        endpoint.encode()
    )
    return backend


def serve_rpc(endpoint: str, threads: int, devices: list[int]) -> None:
    types = c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    handles = (c_void_p * len(devices))(*devices)
    serve = _bind("ggml_backend_rpc_start_server", None, *types)
    serve(endpoint.encode(), None, threads, len(devices), handles)


def thread_pool(threads: int) -> int:
    options = _bind("ggml_threadpool_params_default", _ThreadPoolOptions, c_int)(threads)
    return int(_on_cpu(b"ggml_threadpool_new", c_void_p, POINTER(_ThreadPoolOptions))(options))


def free_thread_pool(pool: int) -> None:
    _on_cpu(b"ggml_threadpool_free", None, c_void_p)(pool)


def _on_cpu(name: bytes, result: Any, *arguments: Any) -> Any:
    """A function of the CPU's back end, which some builds load only at run time."""
    backend = _bind("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"CPU")
    find = _bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return ctypes.CFUNCTYPE(result, *arguments)(find(backend, name))


def read_header(path: Path, keys: Iterable[str]) -> tuple[dict[str, int], dict[str, list[int]]]:
    """A GGUF file's tensor sizes, and the integers under those keys. `gguf` takes seconds."""
    options = _GgufOptions(True)
    file = _bind("gguf_init_from_file", c_void_p, c_char_p, _GgufOptions)(
        os.fsencode(path), options
    )
    if not file:
        return {}, {}

    def get(name: str, result: Any, index: int) -> Any:
        return _bind(f"gguf_get_{name}", result, c_void_p, c_int64)(file, index)

    sizes, numbers = {}, {}
    for index in range(_bind("gguf_get_n_tensors", c_int64, c_void_p)(file)):
        name = get("tensor_name", c_char_p, index).decode(errors="replace")
        sizes[name] = get("tensor_size", c_size_t, index)
    for key in keys:
        if (index := _bind("gguf_find_key", c_int64, c_void_p, c_char_p)(file, key.encode())) >= 0:
            array = (kind := get("kv_type", c_int, index)) == _GGUF_ARRAY
            if item := _GGUF_INTEGERS.get(get("arr_type", c_int, index) if array else kind):
                data = get("arr_data" if array else "val_data", POINTER(item), index)
                numbers[key] = data[: get("arr_n", c_size_t, index) if array else 1]
    _bind("gguf_free", None, c_void_p)(file)
    return sizes, numbers


def _on_log(level: int, text: bytes, _: object) -> None:
    line = " ".join(text.decode(errors="replace").split())
    if level == _ERROR_LEVEL:
        _errors.append(line)
    if line.strip("."):
        log.debug("%s", line)


log_callback = llama_cpp.llama_log_callback(_on_log)


def start() -> None:
    """Set the library up, and keep its log off the terminal."""
    # Or else an abort, as when a shard is lost, attaches a debugger and holds up the failover.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    llama_cpp.llama_log_set(log_callback, None)
    _errors.clear()
    _start_backends()


@cache
def _start_backends() -> None:
    llama_cpp.llama_backend_init()


def last_failure() -> str:
    """llama.cpp's own reason, on one line. Its first error is the cause of the rest."""
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    function, _, reason = first.partition(": ")
    return reason if reason and function.isidentifier() else first
