"""Quantisation-aware training: observed ranges, and rounding that gradients pass through."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils import parametrize


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Buffer(torch.tensor(1.0))

    def forward(self, x):
        if self.training:
            self.top.mul_(0.8).add_(0.2 * x.detach().abs().max())
        step = self.top / 7
        return Round.apply(x / step).clamp(-8, 7) * step


class Weights(nn.Module):
    def forward(self, weight):
        step = weight.detach().abs().flatten(1).amax(1) / 6.7
        zero = torch.zeros_like(step, dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(weight, step, zero, 0, -8, 7)


def main(data):
    net = nn.Sequential(
        nn.Conv1d(2, 3, 3), nn.PReLU(3), Activations(), nn.Flatten(), nn.Linear(12, 2)
    )
    for layer in (net[0], net[-1]):
        parametrize.register_parametrization(layer, "weight", Weights())
    model = torch.compile(data.initialise(net), fullgraph=True)
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.05), []
    for _ in range(3):
        x = torch.fake_quantize_per_tensor_affine(data.randn(4, 2, 6), 0.02, 128, 0, 255)
        loss = F.smooth_l1_loss(model(x), data.randn(4, 2))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    parametrize.remove_parametrizations(net[0], "weight")
    return losses, model.eval()(x), net.state_dict()
