import os
import subprocess
import sys

import pytest

from runner.engines import worker_environment
from runner.engines.machine import Device
from runner.engines.mlx import device, environment

GIB = 1 << 30


def test_a_workers_matrix_products_go_to_openblas():
    code = "import mlx.core as mx; mx.eval(mx.ones((4, 4)) @ mx.ones((4, 4)))"
    settings = worker_environment("mlx") | {"LD_DEBUG": "bindings"}
    log = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True)
    [binding] = [n for n in log.stderr.splitlines() if "libmlx" in n and "`cblas_sgemm'" in n]
    assert "libopenblas" in binding


@pytest.mark.parametrize(
    ("flags", "chosen", "expected"),
    [
        ("fma avx2 avx512f avx512cd avx512dq avx512bw avx512vl", None, "SkylakeX"),
        ("fma avx2 avx512f", None, "Haswell"),
        ("fp asimd", None, None),
        ("fma avx2", "Zen", "Zen"),
    ],
)
def test_kernels_follow_the_cpus_features(tmp_path, monkeypatch, flags, chosen, expected):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setenv("LD_PRELOAD", "libmine.so")
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    if chosen:
        monkeypatch.setenv("OPENBLAS_CORETYPE", chosen)
    settings = os.environ | environment.worker_environment(tmp_path / "cpuinfo")
    assert settings.get("OPENBLAS_CORETYPE") == expected
    assert settings["LD_PRELOAD"].startswith("libmine.so libopenblas")


def test_without_openblas_the_user_is_told(monkeypatch):
    assert device.probe().warning == ""
    monkeypatch.setattr("ctypes.util.find_library", lambda _: None)
    assert environment.worker_environment() == {}
    assert "install libopenblas0" in device.probe().warning


@pytest.mark.parametrize(("host_free", "held", "free"), [(20, 2, 14), (5, 2, 5), (20, 17, 0)])
def test_metal_offers_no_more_than_its_working_set(monkeypatch, host_free, held, free):
    info = {"device_name": "Apple M4", "max_recommended_working_set_size": 16 * GIB}
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    monkeypatch.setattr(device, "host_memory", lambda: (24 * GIB, host_free * GIB))
    monkeypatch.setattr(device.mx, "device_info", lambda: info)
    monkeypatch.setattr(device.mx, "get_active_memory", lambda: held * GIB)
    monkeypatch.setattr(device.mx.metal, "is_available", lambda: True)
    assert device.probe() == Device("Metal (Apple M4)", 16 * GIB, free * GIB)
