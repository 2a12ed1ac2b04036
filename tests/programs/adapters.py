"""Low-rank adapters, put into a frozen model, trained, switched off, and merged."""

import math
from collections import OrderedDict

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parameter import Parameter


class LowRank(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base, self.scale, self.enabled = base, 4 / rank, True
        self.down = Parameter(base.weight.new_empty(rank, base.in_features))
        self.up = Parameter(base.weight.new_zeros(base.out_features, rank))
        nn.init.kaiming_uniform_(self.down, a=math.sqrt(5))

    def forward(self, x):
        return (
            self.base(x) + x @ self.down.T @ self.up.T * self.scale
            if self.enabled
            else self.base(x)
        )


def main(data):
    block = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.GELU())
    net = nn.Sequential(OrderedDict(block=block, head=nn.Linear(8, 4))).requires_grad_(False)
    targets = [name for name, module in net.named_modules() if isinstance(module, nn.Linear)]
    for name in targets:
        net.set_submodule(name, LowRank(net.get_submodule(name)))
    data.initialise(net).compile()
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], 1e-2)

    def switch(enabled):
        for name in targets:
            net.get_submodule(name).enabled = enabled

    losses = []
    for _ in range(3):
        x = data.randn(5, 6)
        with torch.no_grad():
            switch(False)
            reference = net(x).softmax(-1)
            switch(True)
        loss = F.kl_div(net(x).log_softmax(-1), reference, reduction="batchmean")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    adapted = net(x)
    for name in targets:
        adapter = net.get_submodule(name)
        adapter.base.weight.data += adapter.scale * adapter.up.data @ adapter.down.data
        net.set_submodule(name, adapter.base)
    return losses, adapted, net(x), net.state_dict()
