"""The chaos benchmark's short form: each fault once."""

import os
import re
import sys

from tests.support.models import ROOT
from tests.support.processes import Process


def test_no_reply_is_lost_or_altered():
    linux = sys.platform == "linux"
    command = (
        "-m",
        "benchmarks.chaos",
        "--replies",
        1,
        "--partition" if linux else "--no-partition",
    )
    # In a PID namespace, none of its processes can outlive it.
    prefix = ["unshare", "--pid", "--kill-child", "--mount-proc"] if linux else []
    prefix += ["--map-root-user"] if linux and os.geteuid() else []
    with Process("python", *command, env={"PYTHONPATH": str(ROOT)}, prefix=prefix) as chaos:
        assert chaos.popen.wait() == 0
        assert re.search(r"[1-9]\d* moved, 0 lost, 0 altered", chaos.output)
        assert re.search(r"damaged: [1-9]\d*\ncache transfers: [1-9]\d* done", chaos.output)
