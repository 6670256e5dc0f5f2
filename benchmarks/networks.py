"""Kinds of network that users bring, and that transformers does not have."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


def unit(
    before: int, after: int, side: int = 1, stride: int = 1, activation: type = nn.SiLU
) -> nn.Module:
    convolution = nn.Conv2d(before, after, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), activation())


class CrossStage(nn.Module):
    """Half of the channels go through a chain of blocks, and every result is joined."""

    def __init__(self, before: int, after: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = after // 2, residual
        self.enter, self.leave = unit(before, after), unit((2 + depth) * half, after)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """YOLOv8n's layout. It gives four distances and 80 logits for each cell of three grids."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(unit(n // 2, n, 3, 2), CrossStage(n, n, depth, residual=True))
            for n, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.to_pools, self.from_pools = unit(256, 128), unit(512, 256)
        self.up = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.halve = nn.ModuleList([unit(64, 64, 3, 2), unit(128, 128, 3, 2)])
        self.down = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(unit(n, width, 3), unit(width, width, 3), nn.Conv2d(width, width, 1))
                for n in (64, 128, 256)
            )
            for width in (64, 80)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        *_, fine, middle, coarse = itertools.accumulate(
            self.stages, lambda x, stage: stage(x), initial=self.stem(pixels)
        )
        pools = [self.to_pools(coarse)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.from_pools(torch.cat(pools, 1))
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.down[0](torch.cat([self.halve[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.halve[1](middle), coarse], 1))
        bins, logits = (
            torch.cat(
                [f(x).flatten(2) for f, x in zip(head, (fine, middle, coarse), strict=True)], 2
            )
            for head in (self.boxes, self.classes)
        )
        distances = (bins.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
        return torch.cat([distances, logits], 1)


class UNet(nn.Module):
    """It grows by transposed convolutions, and last by bilinear resizing."""

    def __init__(self, classes: int = 21) -> None:
        super().__init__()
        widths = (32, 64, 128, 256)
        self.encoder = nn.ModuleList(self.level(*x) for x in itertools.pairwise((3, *widths)))
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(256, 128, 2, 2), nn.ConvTranspose2d(128, 64, 2, 2)]
        )
        self.grow.append(nn.Sequential(unit(64, 32), nn.Upsample(scale_factor=2, mode="bilinear")))
        self.decoder = nn.ModuleList(self.level(2 * n, n) for n in (128, 64, 32))
        self.head = nn.Conv2d(32, classes, 1)

    @staticmethod
    def level(before: int, after: int) -> nn.Module:
        return nn.Sequential(unit(before, after, 3, 1, nn.ReLU), unit(after, after, 3, 1, nn.ReLU))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.encoder:
            skips.append(level(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, level in zip(self.grow, self.decoder, strict=True):
            x = level(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class Tagger(nn.Module):
    """Two bidirectional LSTM layers, with a label for each token."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 256), nn.Linear(512, 32)
        self.lstm = nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(input_ids))[0])
