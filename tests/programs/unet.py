"""A U-Net that learns to denoise, with a time embedding and an average of its weights."""

import copy
import math

import torch
import torch.nn as nn
import torch.nn.functional as F


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(8, width), nn.SiLU())
        self.enter = nn.Conv2d(1, width, 3, padding=1, padding_mode="reflect")
        self.down = nn.Sequential(
            nn.GroupNorm(2, width), nn.SiLU(), nn.Conv2d(width, 2 * width, 4, 2, 1)
        )
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.leave = nn.Conv2d(4 * width, 1, 1)

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-math.log(100) * torch.arange(4, device=x.device) / 4)
        skip = (
            self.enter(x) + self.time(torch.cat([angles.sin(), angles.cos()], -1))[..., None, None]
        )
        low = self.down(skip)
        up = self.up(low)
        up = F.pad(up, [0, skip.size(3) - up.size(3), 0, skip.size(2) - up.size(2)])
        smooth = F.interpolate(low, size=skip.shape[-2:], mode="bilinear", align_corners=False)
        return self.leave(torch.cat([skip, up, smooth], dim=1))


def main(data):
    net = data.initialise(UNet())
    average = copy.deepcopy(net).requires_grad_(False)
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    kept = torch.cumprod(1 - torch.linspace(1e-2, 0.3, 10), dim=0)

    @torch.compile
    def loss_of(clean, noise, t):
        share = kept[t].view(-1, 1, 1, 1)
        return F.mse_loss(net(share.sqrt() * clean + (1 - share).sqrt() * noise, t), noise)

    losses = []
    for side in (7, 7, 9, 11):
        loss = loss_of(data.randn(2, 1, side, 6), data.randn(2, 1, side, 6), data.randint(10, 2))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for slow, fast in zip(average.parameters(), net.parameters()):
            slow.data.mul_(0.9).add_(fast.data, alpha=0.1)
        losses.append(loss.item())
    return losses, average.state_dict()
