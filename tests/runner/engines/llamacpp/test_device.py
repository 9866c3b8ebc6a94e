import pytest

from runner.engines.llamacpp import device


@pytest.fixture(autouse=True)
def cpu_build(monkeypatch):
    monkeypatch.setattr(device, "gpus", list)
    monkeypatch.setattr(device, "is_apple_silicon", lambda: False)
    monkeypatch.setattr(device, "_GPU_DRIVERS", {})


def test_a_machine_without_a_gpu_gets_no_warning():
    found = device.probe()
    assert (found.name, found.warning) == ("CPU", "")
    assert 0 < found.memory_free <= found.memory_total


def test_a_card_that_the_build_cannot_use_is_named_with_the_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "_GPU_DRIVERS", {tmp_path: ("an NVIDIA GPU", "GGML_CUDA")})
    assert "an NVIDIA GPU" in device.probe().warning
    assert "-DGGML_CUDA=ON" in device.probe().warning


def test_so_is_apples(monkeypatch):
    monkeypatch.setattr(device, "is_apple_silicon", lambda: True)
    assert "-DGGML_METAL=ON" in device.probe().warning


@pytest.mark.parametrize(("shares_host_memory", "added"), [(False, 12 << 30), (True, 0)])
def test_only_a_cards_own_memory_adds_to_the_hosts(monkeypatch, shares_host_memory, added):
    host = device.probe().memory_total
    gpu = device.Processor(0, "CUDA", "card", 45 << 28, 12 << 30, shares_host_memory)
    monkeypatch.setattr(device, "gpus", lambda: [gpu])
    assert device.probe().memory_total == host + added
    assert device.memory_budget([gpu], []).local == (41 << 28,)


def test_a_desktops_varying_share_of_a_card_does_not_change_the_plan():
    def budget(free, bound):
        card = device.Processor(0, "CUDA", "card", free << 20, 12 << 30, False)
        return device.memory_budget([card], [], bound)

    assert budget(11_600, 20 << 30) == budget(11_750, 20 << 30)
    assert budget(11_600, 6 << 30).total <= 6 << 30
