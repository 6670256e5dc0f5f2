"""Small networks with every kind of layer that is quantised."""

import torch
import torch.nn.functional as F
from torch import nn


def relative(result, reference):
    result, reference = (torch.as_tensor(x).detach().double() for x in (result, reference))
    assert reference.std() > 1e-3
    return float((result - reference).norm() / reference.norm())


def block(inputs, outputs, size=1, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, momentum=1.0), nn.ReLU6())


class Convnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.expand = block(3, 18, 3, 2), block(18, 40)
        self.depthwise, self.project = block(40, 40, 3, groups=40), block(40, 18)[:2]
        self.left, self.right = block(18, 10, 3), block(18, 12, groups=2)
        self.head, self.classifier = block(22, 32), nn.Linear(32, 10)
        with torch.no_grad():
            self(images(8))
        self.eval().requires_grad_(False)

    def forward(self, image):
        x = self.stem(image)
        x = F.max_pool2d(x + self.project(self.depthwise(self.expand(x))), 3, 2, 1)
        x = F.avg_pool2d(torch.cat([self.left(x), self.right(x)], 1), 2)
        return self.classifier(self.head(x).mean((2, 3)))


def images(count, side=32):
    coarse = F.interpolate(torch.randn(count, 3, 3, 3), side, mode="bilinear")
    return coarse + 0.3 * torch.randn(count, 3, side, side)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(200, 48), nn.LayerNorm(48)
        self.mix, self.up, self.down = nn.Linear(48, 144), nn.Linear(48, 70), nn.Linear(70, 48)
        self.eval().requires_grad_(False)

    def forward(self, ids, mask):
        x = self.words(ids)
        heads = (y.unflatten(-1, (3, 16)).transpose(1, 2) for y in self.mix(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(*heads, attn_mask=mask[:, None, None].bool())
        x = self.norm(x + y.transpose(1, 2).flatten(2))
        return self.down(F.gelu(self.up(x)))


def sentences(count, length=20):
    return torch.randint(200, (count, length)), torch.ones(count, length, dtype=torch.int64)
