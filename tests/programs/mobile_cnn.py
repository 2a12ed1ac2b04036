"""A CNN of depthwise blocks with batch norm and channel gates, trained on mixed-up images."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1), nn.Hardsigmoid()
        )

    def forward(self, x):
        y = F.hardswish(self.norm(self.depthwise(x)), inplace=True)
        return x + y * self.gate(y)


def main(data):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.ReLU6(True),
        Block(4),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    model = torch.compile(data.initialise(net), fullgraph=True)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)
    losses = []
    for batch in (6, 6, 6, 4):
        images, labels = data.randn(batch, 3, 8, 8), F.one_hot(data.randint(3, batch), 3).float()
        images, labels = (x.lerp(x.roll(1, 0), 0.3) for x in (images, labels))
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    for module in net.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    with torch.inference_mode():
        return losses, model(images).topk(2).indices, net.state_dict()
