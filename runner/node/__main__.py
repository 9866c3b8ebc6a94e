"""A worker's entry point. It reports its engine's device, and then waits for a model."""

import os
import sys

from tutti_proto.ipc import Parent

if __name__ == "__main__":
    parent = Parent()

    from runner.engines import probe_engine
    from runner.node.messages import Failed, Probed

    try:
        parent.send(Probed(probe_engine(sys.argv[1])))
    except Exception as error:
        parent.send(Failed.because(" ".join(str(error).split())))
        os._exit(1)

    from runner.node.worker import main

    main(parent)
