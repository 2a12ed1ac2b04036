"""Runs `tcompile` as a user does."""

import os
import subprocess
import sys

from support import ROOT

GPT = str(ROOT / "examples" / "gpt.py")


def tcompile(*arguments, cwd=ROOT, status=0, env=None):
    done = subprocess.run(
        [sys.executable, "-m", "tcompile", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment(env),
        timeout=600,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def environment(more=None):
    kept = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "NO_COLOR", "FORCE_COLOR")}
    return kept | {"PYTHONPATH": str(ROOT)} | (more or {})


def refused(*arguments, **options):
    """The one line that bad usage gives."""
    done = tcompile(*arguments, status=2, **options)
    assert done.stderr.count("\n") == 1 and not done.stdout, done.stderr
    return done.stderr
