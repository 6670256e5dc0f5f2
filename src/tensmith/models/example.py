"""`example:mobilenetv2`: the network of Sandler et al. (2018), with random weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tensmith.models.inputs import inputs_for
from tensmith.models.shapes import InputShape
from tensmith.models.subject import Inputs, Subject

# For each stage: its blocks' expansion, their output channels, their number, the first's stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.expand = _convolution(inputs, wide) if expansion > 1 else nn.Identity()
        self.depthwise = _convolution(wide, wide, size=3, stride=stride, groups=wide)
        self.project = _convolution(wide, outputs)[:-1]  # no activation
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.project(self.depthwise(self.expand(features)))
        return features + result if self.is_residual else result


class MobileNetV2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels = 32
        self.stem = _convolution(3, channels, size=3, stride=2)
        self.blocks = nn.Sequential()
        for expansion, outputs, count, first_stride in _STAGES:
            for stride in (first_stride, *[1] * (count - 1)):
                self.blocks.append(InvertedResidual(channels, outputs, expansion, stride))
                channels = outputs
        self.head = _convolution(channels, 1280)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, image: Tensor) -> Tensor:
        features = self.head(self.blocks(self.stem(image)))
        logits: Tensor = self.classifier(self.pool(features).flatten(1))
        return logits


def example(shapes: Sequence[InputShape]) -> Subject:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = MobileNetV2()
        # With a new model's statistics the activations vanish, and any result would look right.
        # One batch in training mode replaces them with its own.
        model(_images(6))
        image = _images(1)
    model.eval()
    return Subject(
        model,
        inputs_for(model, shapes) if shapes else Inputs((image,), {}),
        remarks=("This MobileNetV2 has random weights: it shows speed, and recognises nothing.",),
    )


def _convolution(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, momentum=1.0),
        nn.ReLU6(),
    )


def _images(count: int) -> Tensor:
    """Noise with detail at every scale, as photographs have."""
    layers = (torch.randn(count, 3, size, size) for size in (2, 7, 28, 224))
    resized = [nn.functional.interpolate(layer, (224, 224), mode="bilinear") for layer in layers]
    return torch.stack(resized).sum(0) / 2
