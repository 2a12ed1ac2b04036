"""Top-2 routing, where each expert takes a different number of tokens on each call."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Mixture(nn.Module):
    def __init__(self, width=6, count=3):
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 8), nn.GLU(), nn.Linear(4, width)) for _ in range(count)
        )

    def forward(self, x):
        tokens = x.view(-1, x.size(-1))
        logits = self.router(tokens)
        shares, chosen = torch.topk(F.softmax(logits, dim=-1, dtype=torch.float), 2)
        shares = shares / shares.sum(-1, keepdim=True)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == number)
            if rows.numel():
                result.index_add_(0, rows, expert(tokens[rows]) * shares[rows, rank, None])
        load = torch.bincount(chosen.flatten(), minlength=len(self.experts)) / chosen.numel()
        self.balance = (load * logits.softmax(-1).mean(0)).sum() + logits.logsumexp(
            -1
        ).square().mean()
        return x + result.view_as(x)


def main(data):
    net = data.initialise(Mixture())
    model, optimizer, losses = torch.compile(net), torch.optim.SGD(net.parameters(), 0.1), []
    for _ in range(3):
        loss = F.huber_loss(model(data.randn(2, 5, 6)), data.randn(2, 5, 6)) + 0.1 * net.balance
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, net.state_dict()
