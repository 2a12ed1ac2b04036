"""An encoder-decoder transformer that is saved, built again on the meta device, and resumed."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence


class Translator(nn.Module):
    def __init__(self, words=9, width=8):
        super().__init__()
        self.embed = nn.Embedding(words, width, padding_idx=0)
        self.places = nn.Parameter(torch.zeros(5, width))
        self.transformer = nn.Transformer(width, 2, 1, 1, 12, dropout=0.0, batch_first=True)

    def forward(self, source, target):
        inputs = [self.embed(x) + self.places[: x.size(1)] for x in (source, target)]
        ahead, padding = nn.Transformer.generate_square_subsequent_mask(target.size(1)), source == 0
        output = self.transformer(
            *inputs, tgt_mask=ahead, src_key_padding_mask=padding, memory_key_padding_mask=padding
        )
        return F.linear(output, self.embed.weight)


def training_for(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) ** -0.5)


def train(data, net, optimizer, schedule):
    model, losses = torch.compile(net, fullgraph=True), []
    for _ in range(2):
        source, target = (
            pad_sequence([data.randint(8, n) + 1 for n in (5, 3)], True) for _ in range(2)
        )
        loss = F.cross_entropy(
            model(source, target[:, :-1]).flatten(0, 1), target[:, 1:].flatten(), ignore_index=0
        )
        optimizer.zero_grad()
        loss.backward()
        losses += [loss.item(), nn.utils.clip_grad_norm_(net.parameters(), 1.0).item()]
        optimizer.step()
        schedule.step()
    return losses


def main(data):
    net = data.initialise(Translator())
    parts = net, *training_for(net)
    before = train(data, *parts)
    torch.save([part.state_dict() for part in parts], data.folder / "last.pt")

    saved = torch.load(data.folder / "last.pt", map_location="cpu")
    with torch.device("meta"):
        net = Translator()
    net.load_state_dict(saved[0], assign=True)
    optimizer, schedule = training_for(net)
    optimizer.load_state_dict(saved[1])
    schedule.load_state_dict(saved[2])
    return before, train(data, net, optimizer, schedule), net.embed.weight
