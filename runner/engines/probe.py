"""Prints an engine's device as JSON, for `probe_device`."""

import json
import sys
from dataclasses import asdict
from importlib import import_module

if __name__ == "__main__":
    print(json.dumps(asdict(import_module(f"runner.engines.{sys.argv[1]}.device").probe())))
