"""A model of the resampling, segment and special operators, for the tests of each target."""

import torch
import torch.nn.functional as F
from torch import nn, special


class Sundries(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bags = nn.Conv2d(3, 8, 3), nn.EmbeddingBag(256, 4, mode="max")

    def forward(self, image, grid):
        small = F.interpolate(image, (6, 7), mode="bicubic", antialias=True)
        x = self.conv(small / 255).tanh()
        results = (
            F.interpolate(x, (2, 3), mode="bilinear", antialias=True),
            F.grid_sample(x[:, None], grid, padding_mode="reflection", align_corners=False),
            self.bags(small.view(-1, 7).long()),
            torch.fake_quantize_per_tensor_affine(grid, 0.1, 3, 0, 15),
            *(x.erfc(), (x + 3).lgamma(), special.i0e(x), special.ndtri(x / 4 + 0.5)),
            *(x.logcumsumexp(3), grid.histc(4), small.mode(3).values / 255),
            *(grid.nextafter(-grid), grid.frexp().mantissa),
        )
        return torch.cat([y.flatten() for y in results])


def inputs():
    return torch.randint(256, (1, 3, 13, 17), dtype=torch.uint8), torch.randn(1, 2, 3, 2, 3)
