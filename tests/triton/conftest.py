"""With `gpu`, what a test compiles runs on a GPU, while its oracle, eager NumPy, stays on the CPU."""

import pytest

import tcompile


def on(device, value):
    if isinstance(value, tuple | list):
        return type(value)(on(device, item) for item in value)
    return value.to(device) if isinstance(value, tcompile.Tensor) else value


@pytest.fixture
def gpu(cuda, no_libraries, monkeypatch):
    compile, ran = tcompile.compile, []

    def compile_for_gpu(function, **options):
        compiled = compile(function, **options)

        def call(*args):
            there = on("cuda", args)
            with tcompile.device("cuda"):
                result = compiled(*there)
            for old, new in zip(args, there):
                if isinstance(new, tcompile.Tensor) and new._version:
                    old.copy_(new)
            ran.append(True)
            return on("cpu", result)

        return call

    monkeypatch.setattr(tcompile, "compile", compile_for_gpu)
    yield
    assert ran, "nothing reached the GPU"


@pytest.fixture(params=["interpreter", "gpu"])
def anywhere(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
