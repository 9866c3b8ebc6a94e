import pytest

from runner.engines import ENGINES, worker_environment


@pytest.mark.parametrize("engine", ENGINES)
def test_a_worker_gets_its_drivers_variables_and_no_secret(monkeypatch, engine):
    wanted = {"CUDA_VISIBLE_DEVICES", "GGML_METAL_DEVICES", "HSA_OVERRIDE_GFX_VERSION"}
    secret = {"HF_TOKEN", "TUTTI_SEARXNG", "TUTTI_REDIS", "NVIDIA_API_KEY", "HTTPS_PROXY"}
    for name in wanted | secret:
        monkeypatch.setenv(name, "marked")
    assert {n for n, value in worker_environment(engine).items() if value == "marked"} == wanted


@pytest.mark.linux
@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("", "glibc.malloc.hugetlb=1"),
        ("glibc.malloc.check=3", "glibc.malloc.check=3:glibc.malloc.hugetlb=1"),
        ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
    ],
)
def test_llama_cpp_gets_huge_pages_unless_the_user_chose(monkeypatch, given, passed):
    monkeypatch.setenv("GLIBC_TUNABLES", given)
    assert worker_environment("llamacpp")["GLIBC_TUNABLES"] == passed
