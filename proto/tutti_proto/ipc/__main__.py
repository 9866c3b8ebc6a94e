"""A pool's child: calls the functions of one module, one at a time."""

import importlib
import signal
import sys
import warnings

from tutti_proto.ipc import JobError, Parent


def main() -> None:
    parent = Parent()
    warnings.simplefilter("ignore")
    module = importlib.import_module(sys.argv[1])
    while True:
        function, arguments, cpu_seconds = parent.receive()
        # The timer counts processor time, so a busy machine does not trip it. It ends the process.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            parent.send((None, getattr(module, function)(*arguments)))
        except (JobError, UnicodeEncodeError) as error:
            parent.send((str(error).encode(errors="replace").decode(), None))
        signal.setitimer(signal.ITIMER_PROF, 0)
        del arguments


if __name__ == "__main__":
    main()
