"""Small CNNs' training steps, compiled, against eager PyTorch: `python -m benchmarks.cnn`."""

import argparse

import numpy as np
import torch

import tcompile

from .timing import race, restart_with_equal_memory


def lenet(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def _unit(nn, inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def vgg(nn):
    return nn.Sequential(
        *(_unit(nn, 3, 32), nn.MaxPool2d(2), _unit(nn, 32, 64), nn.MaxPool2d(2)),
        *(_unit(nn, 64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
    )


def resnet(nn):
    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.body = nn.Sequential(_unit(nn, width, width), _unit(nn, width, width)[:2])

        def forward(self, x):
            return (x + self.body(x)).relu()

    return nn.Sequential(
        *(_unit(nn, 3, 16), Block(16), _unit(nn, 16, 32, 2), Block(32), _unit(nn, 32, 64, 2)),
        *(Block(64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


MODELS = {
    "lenet": (lenet, (64, 1, 28, 28)),
    "vgg": (vgg, (32, 3, 32, 32)),
    "resnet": (resnet, (32, 3, 32, 32)),
}


def training_step(xp, name, state, wrap):
    build, shape = MODELS[name]
    model, rng = build(xp.nn), np.random.default_rng(0)
    model.load_state_dict({key: xp.tensor(value.numpy()) for key, value in state.items()})
    images = xp.tensor(rng.standard_normal(shape, np.float32))
    labels = xp.tensor(rng.integers(0, 10, shape[0]))
    optimizer, forward = xp.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), wrap(model)

    def step():
        optimizer.zero_grad()
        loss = xp.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def measure(name):
    """Seconds for a step of each library, once their first losses are seen to agree."""
    state = MODELS[name][0](torch.nn).state_dict()
    steps = {
        "torch": training_step(torch, name, state, lambda model: model),
        "tcompile": training_step(tcompile, name, state, tcompile.compile),
    }
    np.testing.assert_allclose(*([step() for _ in range(3)] for step in steps.values()), rtol=1e-3)
    return race(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    for name in parser.parse_args().model or MODELS:
        theirs, ours = measure(name).values()
        print(
            f"{name:8} torch {theirs * 1e3:6.1f} ms   tcompile {ours * 1e3:6.1f} ms   {theirs / ours:.2f}x"
        )


if __name__ == "__main__":
    restart_with_equal_memory()
    main()
