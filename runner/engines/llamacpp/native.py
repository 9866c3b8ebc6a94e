"""The parts of the wheel's libraries that llama-cpp-python does not bind, and their log."""

import ctypes
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import llama_cpp

_LIBRARY = llama_cpp.llama_cpp._lib  # a symbol is also found in the ggml libraries that it links
# Each ordinary ctypes call gives up the GIL, and may wait 5 ms for it while another thread renders
# a prompt. Calls that are made for every token, and return at once, keep it.
_KEEPING_GIL = ctypes.PyDLL(_LIBRARY._name)
_ERROR_LEVEL = 4

log = logging.getLogger(__name__)
_errors: deque[str] = deque(maxlen=64)
_transcripts: list[list[str]] = []


class LoadError(Exception):
    """llama.cpp could not make a model or a context. The message is its reason."""


def bind(name: str, result: Any, *arguments: Any, library: ctypes.CDLL = _LIBRARY) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


def _quick(name: str, result: Any, *arguments: Any) -> Any:
    return bind(name, result, *arguments, library=_KEEPING_GIL)


class _GgufOptions(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class _PointerVector(ctypes.Structure):
    """std::vector<T *>, as libstdc++ and libc++ both lay it out."""

    _fields_ = (("begin", c_void_p), ("end", c_void_p), ("capacity", c_void_p))


class _TensorHead(ctypes.Structure):
    _fields_ = (("type", c_int), ("buffer", c_void_p))


class _NamedTensor(ctypes.Structure):
    """std::pair<std::string, ggml_tensor *>, as libstdc++ lays it out."""

    _fields_ = (("name", c_void_p * 4), ("tensor", POINTER(_TensorHead)))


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


batch_clear = _quick("llama_batch_ext_clear", None, c_void_p)
batch_add = _quick("llama_batch_ext_add_token", c_int32, c_void_p, c_int32, c_int32)
batch_set_position = _quick("llama_batch_ext_set_pos", c_bool, c_void_p, c_int32, POINTER(c_int32))
batch_set_output = _quick("llama_batch_ext_set_output_logits", c_bool, c_void_p, c_int32, c_bool)
sequence_remove = _quick("llama_memory_seq_rm", c_bool, c_void_p, c_int32, c_int32, c_int32)
process = bind("llama_process", c_int32, c_void_p, c_int, c_void_p)
get_logits = bind("llama_get_logits", c_void_p, c_void_p)

device_count = bind("ggml_backend_dev_count", c_size_t)
device_at = bind("ggml_backend_dev_get", c_void_p, c_size_t)
device_type = bind("ggml_backend_dev_type", c_int, c_void_p)
device_description = bind("ggml_backend_dev_description", c_char_p, c_void_p)
device_memory = bind(
    "ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t)
)
device_backend = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
backend_name = bind("ggml_backend_reg_name", c_char_p, c_void_p)
backend_device_count = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
backend_device_at = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", c_void_p)

tensor_bytes = bind("ggml_nbytes", c_size_t, c_void_p)
tensor_data = bind("ggml_get_data", c_void_p, c_void_p)
attach_thread_pool = bind("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)


def cache_tensors(memory: int) -> list[int]:
    """The tensors of a KV cache that holds something. Only C++ linkage offers them."""
    name = "_Z24llama_memory_get_tensorsP14llama_memory_i"
    vector = bind(name, _PointerVector, c_void_p)(memory)
    if not vector.begin:
        return []
    count = (vector.end - vector.begin) // ctypes.sizeof(c_void_p)
    return list((c_void_p * count).from_address(vector.begin))


def weight_buffers(model: int) -> list[tuple[int, int]]:
    """The address and size of each allocation that holds weights."""
    name = "_Z29llama_internal_get_tensor_mapB5cxx11PK11llama_model"
    if not hasattr(_LIBRARY, name):  # built with another C++ library
        return []
    vector = bind(name, POINTER(_PointerVector), c_void_p)(model).contents
    count = (vector.end - vector.begin) // ctypes.sizeof(_NamedTensor)
    tensors = (_NamedTensor * count).from_address(vector.begin)
    buffers = {entry.tensor.contents.buffer for entry in tensors}
    base = bind("ggml_backend_buffer_get_base", c_void_p, c_void_p)
    size = bind("ggml_backend_buffer_get_size", c_size_t, c_void_p)
    return [(base(buffer), size(buffer)) for buffer in buffers if buffer]


def thread_pool(threads: int) -> int:
    options = bind("ggml_threadpool_params_default", _ThreadPoolOptions, c_int)(threads)
    return int(_on_cpu(b"ggml_threadpool_new", c_void_p, POINTER(_ThreadPoolOptions))(options))


def free_thread_pool(pool: int) -> None:
    _on_cpu(b"ggml_threadpool_free", None, c_void_p)(pool)


def _on_cpu(name: bytes, result: Any, *arguments: Any) -> Any:
    """A function of the CPU's back end, which some builds load only at run time."""
    backend = bind("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"CPU")
    find = bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return ctypes.CFUNCTYPE(result, *arguments)(find(backend, name))


def tensor_sizes(path: bytes) -> dict[str, int]:
    """Each tensor's bytes in one GGUF file, by name. The `gguf` package takes seconds for this."""
    file = bind("gguf_init_from_file", c_void_p, c_char_p, _GgufOptions)(path, _GgufOptions(True))
    if not file:
        return {}
    name = bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
    size = bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
    count = bind("gguf_get_n_tensors", c_int64, c_void_p)(file)
    sizes = {name(file, i).decode(errors="replace"): size(file, i) for i in range(count)}
    bind("gguf_free", None, c_void_p)(file)
    return sizes


def _on_log(level: int, text: bytes, _: object) -> None:
    line = " ".join(text.decode(errors="replace").split())
    if level == _ERROR_LEVEL:
        _errors.append(line)
    for lines in _transcripts:
        lines.append(line)
    if line.strip("."):
        log.debug("%s", line)


_log_callback = llama_cpp.llama_log_callback(_on_log)


@contextmanager
def transcript() -> Iterator[list[str]]:
    """Collect what llama.cpp logs."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


def start() -> None:
    """Set the library up, and keep its log off the terminal."""
    # Or else an abort, as when a shard is lost, attaches a debugger and holds up the failover.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    llama_cpp.llama_log_set(_log_callback, None)
    _errors.clear()
    _start_backends()


@cache
def _start_backends() -> None:
    llama_cpp.llama_backend_init()


def last_failure() -> str:
    """llama.cpp's own reason, on one line. Its first error is the cause; the rest are echoes."""
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    function, _, reason = first.partition(": ")
    return reason if reason and function.isidentifier() else first
