"""What a second process takes from the disk cache, and what it must not."""

import os

from support import run_python

PROGRAM = """
import sys
import tcompile as tc

model = tc.nn.Sequential(*(tc.nn.LeakyReLU({slope}) for _ in range(100)))
compiled, x = tc.compile(model), -tc.ones(1, dtype=tc.float64)
assert compiled(x).item() == compiled(x).item() == model(x).item()
print(any(name.startswith("tcompile.codegen.triton.") for name in sys.modules))
model[50].negative_slope = 3.0
assert compiled(x).item() == model(x).item()
"""


def test_a_long_guard_is_compiled_once_and_checks_each_process_s_own_objects(tmp_path):
    env, entries = os.environ | {"TCOMPILE_CACHE_DIR": str(tmp_path)}, []
    for slope in (0.5, 0.5, 2.0):
        assert run_python(PROGRAM.format(slope=slope), env=env).stdout.split() == ["False"]
        entries.append({path.name for path in tmp_path.glob("*/bytecode/*")})
    assert entries[0] and entries[0] == entries[1]
