import subprocess

import pytest

from tests.support.models import ROOT
from tests.support.processes import BIN


@pytest.mark.parametrize(
    ("schema", "path"),
    [("compose-spec", "deploy/compose.yaml"), ("github-workflows", ".github/workflows/ci.yml")],
)
def test_a_file_fits_its_published_schema(schema, path):
    command = [BIN / "check-jsonschema", "--builtin-schema", f"vendor.{schema}", ROOT / path]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
