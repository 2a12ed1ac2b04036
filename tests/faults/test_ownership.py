"""Memory is taken over only if nothing else holds it, however Python is evaluating frames."""

import pytest
from support import run_python

SCRIPT = """
import sys, threading
from torch._C._dynamo.eval_frame import set_eval_frame

def hold_the_hook():
    set_eval_frame(False)
    hooked.set()
    done.wait()
    set_eval_frame(None)

def hook():
    thread.start()
    hooked.wait()

def unhook():
    done.set()
    thread.join()

hooked, done = threading.Event(), threading.Event()
thread = threading.Thread(target=hold_the_hook, daemon=True)
if sys.argv[1] == "import":
    hook()
import tcompile
unhook() if sys.argv[1] == "import" else hook()

x = tcompile.ones(4, requires_grad=True)
held, addresses = tcompile.ones(4), []
x.backward(held)
x.grad.add_(1)
assert held.tolist() == [1] * 4

x.grad, y = None, x * 2
y.grad_fn.register_hook(lambda grads, _: addresses.append(grads[0].data_ptr()))
y.sum().backward()
assert x.grad.data_ptr() == addresses[0], "a gradient that nothing else held was copied"
"""


@pytest.mark.one_in(2)
@pytest.mark.parametrize("hooked_during", ["import", "backward"])
def test_another_thread_may_be_inside_dynamo(hooked_during):
    run_python(SCRIPT, hooked_during)
