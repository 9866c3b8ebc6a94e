import pytest

from runner.engines import machine


@pytest.mark.parametrize(
    ("physical", "efficiency", "allowed", "quota", "cores"),
    [
        (8, None, range(16), "max", 8),
        (24, "16-31\n", range(32), "max", 8),
        (8, "4-5,6,7\n", range(8), "max", 4),
        (8, "\n", range(16), "max", 8),
        (24, "16-31\n", range(14, 20), "max", 2),
        (24, "16-31\n", range(16, 28), "max", 12),
        (24, "16-31\n", range(32), "250000", 3),
    ],
)
def test_threads_leave_out_efficiency_cores(
    monkeypatch, tmp_path, physical, efficiency, allowed, quota, cores
):
    if efficiency:
        (tmp_path / "cpus").write_text(efficiency)
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(machine, "_INTEL_EFFICIENCY_CPUS", tmp_path / "cpus")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "is_apple_silicon", lambda: False)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: set(allowed))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: physical)
    assert machine.usable_cores() == cores
