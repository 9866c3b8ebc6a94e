"""Shows that parsing takes linear time, on ordinary output and on output meant to be slow.

Each reply is parsed at full length and at a tenth of it. Growth is the ratio of their CPU time per
token: 1 is linear, 10 is quadratic. The peer is Python's incremental UTF-8 decoder alone, the least
that any detokenizer does. The run fails if a reply's growth is over 3.
"""

import argparse
import codecs
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from tests.parsers.long_replies import REPLIES, Tokens

MAX_GROWTH = 3


def microseconds_each(steps: Sequence[Callable[[], object]]) -> float:
    start = time.process_time()
    for step in steps:
        step()
    return (time.process_time() - start) / len(steps) * 1e6


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--tokens", type=int, default=1_000_000, help="the length of each reply")
    cli.add_argument("--lexer", choices=("tokens", "text"), default="text")
    cli.add_argument("--deltas", action="store_true", help="give arguments in pieces too")
    cli.add_argument("--only", choices=REPLIES, action="append", metavar="REPLY")
    args = cli.parse_args()
    if args.tokens < 1000:
        cli.error("--tokens must be at least 1000 to be timed")

    decode = partial(codecs.getincrementaldecoder("utf-8")().decode, b" tide")
    peer = microseconds_each([decode] * args.tokens)
    print(f"{args.tokens:,} tokens, {args.lexer} lexer; the peer takes {peer:.2f} µs a token")
    print(f"{'reply':24}{'µs/token':>10}{'× peer':>8}{'growth':>8}")
    worst = 0.0
    for name in args.only or REPLIES:
        short, full = (
            microseconds_each(Tokens(REPLIES[name], length).steps(args.lexer, deltas=args.deltas))
            for length in (args.tokens // 10, args.tokens)
        )
        worst = max(worst, full / short)
        print(f"{name:24}{full:10.2f}{full / peer:8.1f}{full / short:8.2f}", flush=True)
    return int(worst > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
