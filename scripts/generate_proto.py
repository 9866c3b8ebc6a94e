"""Regenerate tutti_proto's code from its .proto files; with --check, fail if it is stale."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent / "proto"


def generate(out: str) -> None:
    sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tutti_proto/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
    plugins = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for arguments in (
        [f"--python_out={out}", f"--mypy_out=quiet:{out}", *sources],
        [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}", "tutti_proto/cluster.proto"],
    ):
        subprocess.run([*protoc, *arguments], cwd=ROOT, env=plugins, check=True)


def generated_files(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in root.glob("tutti_proto/*_pb2*")}


def main() -> None:
    if "--check" not in sys.argv:
        return generate(str(ROOT))
    with tempfile.TemporaryDirectory() as fresh:
        generate(fresh)
        if generated_files(Path(fresh)) != generated_files(ROOT):
            sys.exit("The code in proto/tutti_proto is stale: run `make proto` and commit it.")


if __name__ == "__main__":
    main()
