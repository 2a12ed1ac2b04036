"""The `tcompile` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from ..version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tcompile", description="An autograd compiler for training.")
    parser.add_argument("--version", action="version", version=f"tcompile {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo",
        help="train a small transformer, eager and compiled, offline",
        epilog="example: tcompile demo --steps 100",
    )
    demo.add_argument("--steps", type=_positive, default=300, help="default: %(default)s")
    options = parser.parse_args(arguments)

    from .demo import run  # `rich` is slow to import, and --help does not need it

    try:
        run(options.steps)
    except KeyboardInterrupt:
        return 130
    return 0
