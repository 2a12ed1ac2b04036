"""The `tcompile` command: its options, and how it ends. `commands.py` does the work."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from ..version import __version__
from .errors import UsageError, UserCodeError, print_traceback

TARGETS = ("cpu", "sm_80", "sm_90", "sm_100", "gfx942")
STAGES = ("summary", "graph", "joint", "partition", "triton", "c", "ptx", "sass", "guards")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_INPUTS = """inputs:
  f32[8,1024]       a tensor; also F32[8, 1024], float32[8x1024], bf16, i64, bool, ...
  f32[8,1024]:grad  one that is trained; with 4 or 5 sizes, also :channels_last
  f32[batch=8,64]   one with a named size, which is symbolic
  f32[]             one with no dimensions
  0.5, 3, True      a Python value
  labels=i64[8]     any of these as a keyword argument

"""


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, and which takes `-1e-3` as a value."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$)")  # so that -1e-3 is an input

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)}\n")


def _one_line(message: str) -> str:
    return "".join(c if c.isprintable() else " " for c in message)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _budget(text: str) -> int | float:
    match = re.fullmatch(r"(\d*\.?\d+) ?(%|([kmg]i?)?b?)", text.strip().lower().replace("_", ""))
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is neither bytes (64MB) nor a fraction (0.5)")
    number, unit = float(match[1]), match[2]
    if unit == "%" or (not unit and "." in match[1]):
        return number / 100 if unit else number
    return int(number * _UNITS[match[3] or ""])


def _bytes(text: str) -> int:
    if not text.strip()[-1:].isalpha():
        raise argparse.ArgumentTypeError(f"{text!r} has no unit, as in 24GB")
    return int(_budget(text))


def _add_function(parser: argparse.ArgumentParser, compile_options: bool = True) -> None:
    """Add the arguments that name a function, its inputs, and how to compile it."""
    add = parser.add_argument
    add(
        "function",
        metavar="FUNC",
        help="FILE.py:NAME or module:NAME; a function, a module, or a call that makes one",
    )
    add(
        "-i",
        "--input",
        dest="inputs",
        metavar="INPUT",
        nargs="+",
        action="extend",
        default=[],
        help="its arguments, in order",
    )
    add("--torch", action="store_true", help="load the file under PyTorch itself")
    add = parser.add_argument_group("options of compile").add_argument
    add("--memory-budget", metavar="N", type=_budget, help="bytes (64MB) or a fraction (0.5)")
    if compile_options:
        add("--fullgraph", action="store_true", help="fail where the call is not one graph")
        add("--dynamic", action=argparse.BooleanOptionalAction, help="make every size symbolic")
        add("--lazy-outputs", action="store_true", help="compute no large result that is unread")
        add("--backend", default="auto", help="auto, c or triton")
        add("--mode", help="default, reduce-overhead, or max-autotune[-no-cudagraphs]")


def _parser() -> argparse.ArgumentParser:
    """The parser of all the commands and their options."""
    parser = _Parser(
        prog="tcompile",
        description="An autograd compiler for training.",
        epilog="example:\n  tcompile inspect model.py:block -i 'bf16[8,1024,768]:grad'",
    )
    parser.add_argument("--version", action="version", version=f"tcompile {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, about: str, example: str) -> argparse.ArgumentParser:
        epilog = f"{_INPUTS * (' -i ' in example)}example:\n  tcompile {name} {example}".rstrip()
        return commands.add_parser(name, help=about, description=about, epilog=epilog)

    def add_target(to: argparse.ArgumentParser, about: str, default: str | None = None) -> None:
        to.add_argument("--target", choices=TARGETS, type=str.lower, default=default, help=about)

    inspect = command(
        "inspect",
        "show what a function compiles to; nothing runs, and no GPU is needed",
        "model.py:block -i 'bf16[8,1024,768]:grad' --show triton --kernel softmax",
    )
    _add_function(inspect)
    add_target(inspect, "default: sm_90, or cpu for C")
    add = inspect.add_argument
    add("--show", choices=STAGES, type=str.lower, default="summary", help="default: summary")
    add("-k", "--kernel", action="append", help="only kernels with this id, name or op")
    add("--device-memory", metavar="N", type=_bytes, help="as in 24GB; default: the target's")
    add(
        "--optimizer-states",
        metavar="N",
        type=float,
        default=2,
        help="the optimizer's tensors for each parameter; default: AdamW's 2",
    )
    add(
        "--split-backward",
        metavar="WEIGHT",
        nargs="*",
        help="show the backward's two parts; default weights: the Parameters",
    )
    add("--json", action="store_true", help="print the whole report as JSON")
    add("--html", metavar="FILE", help="also write the report as one page")

    run = command("run", "run a script with `torch` meaning tcompile", "train.py --epochs 1")
    run.add_argument("script", nargs=argparse.REMAINDER, help="SCRIPT.py and its arguments")
    run.usage = "%(prog)s [-h] SCRIPT.py [ARGS...]"

    trace = command(
        "trace",
        "run a script, and report each compile, recompile and break",
        "--html report.html train.py --epochs 1",
    )
    trace.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    trace.add_argument("--html", metavar="FILE", help="also write the report as one page")
    add_target(trace, "of the kernels in those files; default: what ran")
    trace.add_argument("script", nargs=argparse.REMAINDER, help="SCRIPT.py and its arguments")
    trace.usage = "%(prog)s [-h] [--json FILE] [--html FILE] [--target T] SCRIPT.py [ARGS...]"

    export = command(
        "export",
        "write tunable kernels and an autograd.Function as a file that needs only torch and triton",
        "model.py:rms_norm -i 'bf16[8,seq=1024,768]:grad' 'bf16[768]:grad' -o kernels.py",
    )
    _add_function(export, compile_options=False)
    add_target(export, "whose shared memory the kernels must fit; default: sm_90", "sm_90")
    export.add_argument(
        "-o", "--output", metavar="FILE.py", required=True, help="the file to write"
    )
    export.add_argument("--fixed", action="store_true", help="only named sizes are free")
    export.add_argument("--name", help="of the exported function; default: NAME")

    bench = command(
        "bench",
        "time eager against compiled, kernel by kernel",
        "model.py:loss -i 'f32[512,1000]:grad' 'i64[512]:below=1000' --chrome-trace step.json",
    )
    _add_function(bench)
    add = bench.add_argument
    add("--device", default="cpu", help="cpu or cuda[:N]; default: cpu")
    add("--seconds", type=_seconds, default=0.5, help="for each measurement; default: 0.5")
    add("--json", action="store_true", help="print the results as JSON")
    add("--chrome-trace", "--trace", metavar="FILE", help="also write one step as a Chrome trace")

    doctor = command("doctor", "say what works on this machine, and how to mend the rest", "")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    cache = command("cache", "show or empty the disk cache", "info")
    cache.add_argument("action", choices=("info", "clear"))
    demo = command("demo", "train a small transformer, eager and compiled, offline", "--steps 100")
    demo.add_argument("--steps", type=_positive, default=300, help="default: %(default)s")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and give its exit status."""
    options = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure") and options.command not in ("run", "trace"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Slow to import, and neither --help nor a script needs it.
        commands = import_module(".run" if options.command == "run" else ".commands", __package__)

        status = getattr(commands, options.command)(options)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"tcompile {options.command}: {_one_line(str(error))}", file=sys.stderr)
        return 2
    except UserCodeError as error:
        assert error.__cause__ is not None
        print_traceback(error.__cause__)
        return 1
    except BrokenPipeError:  # as after `| head`; Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
