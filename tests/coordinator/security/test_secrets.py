import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator.errors import StartupError
from coordinator.security.secrets import ensure_secrets, read_secrets


def test_racing_coordinators_agree_on_private_secrets(tmp_path):
    home = tmp_path / "home"
    with ThreadPoolExecutor(4) as pool:
        made, new = zip(*pool.map(ensure_secrets, [home] * 4), strict=True)
    assert (len(set(made)), sum(new)) == (1, 1)
    (path,) = home.iterdir()
    assert (home.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    assert made[0].api_key not in repr(made[0])


def test_a_copy_saved_on_windows_reads_the_same(tmp_path):
    made, _ = ensure_secrets(tmp_path)
    path = tmp_path / "secrets.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_secrets(tmp_path) == made


@pytest.mark.parametrize("version", [1, "1", 1.0, "1.0"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_other_spellings_of_the_version_and_the_text_read_the_same(tmp_path, version, encoding):
    made, _ = ensure_secrets(tmp_path)
    path = tmp_path / "secrets.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": version}), encoding)
    assert read_secrets(tmp_path) == made


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda fields: json.dumps(fields)[:50], "damaged"),
        (lambda fields: "[]", "damaged"),
        (lambda fields: json.dumps(fields | {"certificate": "x"}), "damaged"),
        (lambda fields: json.dumps(fields | {"api_key": 5}), "damaged"),
        (lambda fields: json.dumps(fields | {"version": 2}), "upgrade"),
        (lambda fields: json.dumps({"version": "2"}), "has format 2, .* upgrade"),
        (lambda fields: json.dumps(fields | {"version": "one"}), "damaged .*version"),
        (lambda fields: json.dumps(fields | {"version": 0}), "damaged .*version"),
        (lambda fields: json.dumps(fields | {"version": None}), "damaged .*version"),
        (lambda fields: "{}", "damaged .*version"),
    ],
)
def test_unreadable_secrets_are_reported_and_left_alone(tmp_path, spoil, message):
    ensure_secrets(tmp_path)
    path = tmp_path / "secrets.json"
    path.write_text(spoiled := spoil(json.loads(path.read_text())))
    with pytest.raises(StartupError, match=message):
        ensure_secrets(tmp_path)
    assert path.read_text() == spoiled
