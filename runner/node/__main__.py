"""A worker's entry point. The supervisor runs it, passing its end of their pipe."""

import signal
import sys

if __name__ == "__main__":
    # A terminal or a service manager signals the whole group, but the supervisor decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    from runner.node.worker import main

    main(int(sys.argv[1]))
