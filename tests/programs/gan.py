"""A convolutional GAN whose critic has spectral norm and a gradient penalty."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils import spectral_norm


def main(data):
    generator = nn.Sequential(
        *(nn.Unflatten(1, (5, 1, 1)), nn.ConvTranspose2d(5, 4, 2, bias=False), nn.BatchNorm2d(4)),
        *(nn.ReLU(True), nn.ConvTranspose2d(4, 1, 4, 2, 1), nn.Tanh()),
    )
    critic = nn.Sequential(
        spectral_norm(nn.Conv2d(1, 3, 4, 2, 1)),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(3, 1, 2),
        nn.Flatten(0),
    )
    generate, judge = (torch.compile(data.initialise(net)) for net in (generator, critic))
    optimizers = [
        torch.optim.Adam(net.parameters(), 1e-2, (0.5, 0.9)) for net in (critic, generator)
    ]
    criterion, losses = nn.BCEWithLogitsLoss(), []
    for _ in range(3):
        real, fake = data.randn(4, 1, 4, 4).tanh(), generate(data.randn(4, 5))
        between = torch.lerp(real, fake.detach(), data.randn(4, 1, 1, 1).sigmoid()).requires_grad_()
        (slope,) = torch.autograd.grad(judge(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(2, dim=1) - 1).pow(2).mean()
        loss = (
            criterion(judge(real), torch.ones(4))
            + F.softplus(judge(fake.detach())).mean()
            + penalty
        )
        critic.zero_grad()
        loss.backward()
        optimizers[0].step()

        critic.requires_grad_(False)
        fooled = F.binary_cross_entropy(torch.sigmoid(judge(fake)), torch.full((4,), 0.9))
        generator.zero_grad()
        fooled.backward()
        optimizers[1].step()
        critic.requires_grad_(True)
        losses += [loss.item(), fooled.item()]
    return losses, generator.state_dict(), critic.state_dict()
