import pytest

from runner.engines.mlx import device

GIB = 1 << 30


@pytest.mark.parametrize(
    ("total", "working_set", "flag", "share", "wired"),
    [
        (16, 12, None, None, [10]),
        (16, 12, None, 6, [5]),
        (8, 6, None, 99, [2]),
        (96, 80, None, None, [64]),
        (96, 48, None, None, [48]),
        (16, 12, 11, 6, [11]),
        (16, 12, 99, None, [12]),
        (16, 12, 0, None, []),
    ],
)
def test_the_wired_limit_leaves_macos_room(monkeypatch, total, working_set, flag, share, wired):
    info = {"memory_size": total * GIB, "max_recommended_working_set_size": working_set * GIB}
    calls = []
    monkeypatch.setattr(device.mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(device.mx, "device_info", lambda: info)
    monkeypatch.setattr(device.mx, "set_wired_limit", calls.append)
    device.set_wired_limit(flag and flag * GIB, share and share * GIB)
    assert calls == [size * GIB for size in wired]
