"""Graph convolution and graph attention, by messages along a list of edges."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Convolution(nn.Linear):
    def forward(self, x, edges):
        source, target = edges
        scale = torch.zeros(len(x)).scatter_add_(0, target, torch.ones(len(target))).pow(-0.5)
        scale[scale == float("inf")] = 0
        messages = super().forward(x)[source] * (scale[source] * scale[target]).unsqueeze(-1)
        return messages.new_zeros(len(x), self.out_features).index_add_(0, target, messages)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.query = nn.Parameter(torch.empty(heads, 2 * width // heads))
        nn.init.xavier_uniform_(self.query, gain=nn.init.calculate_gain("leaky_relu", 0.2))

    def forward(self, x, edges):
        x = x.view(len(x), len(self.query), -1)
        source, target = edges[0], edges[1]
        scores = F.leaky_relu(
            torch.einsum("ehd,hd->eh", torch.cat([x[source], x[target]], -1), self.query), 0.2
        )
        index, blank = target[:, None].expand_as(scores), scores.new_zeros(x.shape[:2])
        top = blank.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
        shares = (scores - top[target]).exp()
        shares = shares / blank.scatter_add(0, index, shares)[target]
        return torch.zeros_like(x).index_add(0, target, shares[..., None] * x[source]).flatten(1)


def main(data):
    layers = data.initialise(nn.ModuleDict({"mix": Convolution(5, 4), "attend": Attention(4, 2)}))
    model = torch.compile(
        lambda x, edges: layers.attend(F.elu(layers["mix"](x, edges)), edges), fullgraph=True
    )
    optimizer, losses = torch.optim.Adam(layers.parameters(), 1e-2, weight_decay=5e-4), []
    for nodes, count in ((7, 15), (9, 20), (6, 17)):
        labels, known = data.randint(4, nodes), torch.arange(nodes) % 3 != 0
        logits = model(data.randn(nodes, 5), data.randint(nodes, 2, count))
        loss = F.cross_entropy(logits[known], labels[known])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, layers.state_dict()
