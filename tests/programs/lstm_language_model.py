"""An LSTM language model with tied weights, whose state is carried from window to window."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, words=11, width=6):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.rnn = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.decode = nn.Linear(width, words)
        self.decode.weight = self.embed.weight

    def forward(self, tokens, state):
        self.rnn.flatten_parameters()
        output, state = self.rnn(self.embed(tokens), state)
        return F.log_softmax(self.decode(output), dim=-1), state


def main(data):
    net, text = data.initialise(Model()), data.randint(11, 3, 12)
    model, optimizer = torch.compile(net), torch.optim.RMSprop(net.parameters(), 1e-2)
    state, losses = tuple(next(net.parameters()).new_zeros(2, 3, 6) for _ in range(2)), []
    for start in range(0, 11, 3):
        window = text[:, start : start + 4]
        log_probs, state = model(window[:, :-1], tuple(part.detach() for part in state))
        loss = F.nll_loss(log_probs.transpose(1, 2), window[:, 1:])
        net.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(net.parameters(), 0.05)
        optimizer.step()
        losses.append(loss.item())
    return losses, state, nn.utils.parameters_to_vector(net.parameters())
