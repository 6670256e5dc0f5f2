"""The models, each with inputs to build on and inputs to check on."""

import random
from collections.abc import Callable
from importlib.resources import files
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from skimage.io import imread
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import networks

Inputs = tuple[Tensor, ...]

CALIBRATION_SIZE, HELD_OUT_SIZE = 32, 32


class Workload(NamedTuple):
    module: nn.Module  # in evaluation mode; takes tensors by position and returns one
    example: Inputs
    unseen: Inputs  # other values of the same shapes
    # Real data for lower precisions, from different sources: to calibrate on, and to be judged on.
    calibration: list[Inputs]
    held_out: list[Inputs]

    @property
    def is_transformer(self) -> bool:
        """Or recurrent: the peers advise dynamic quantisation for both."""
        return any(isinstance(x, nn.LayerNorm | nn.RNNBase) for x in self.module.modules())


def load(name: str, batch: int = 1) -> Workload:
    """One of `MODELS` or `UNTUNED`. It is the same in every process."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    workload = (MODELS | UNTUNED)[name]()
    workload.module.eval().requires_grad_(False)

    def batched(inputs: Inputs) -> Inputs:
        """With real inputs behind the first, so that no two rows are alike."""
        return tuple(map(torch.cat, zip(inputs, *workload.calibration[: batch - 1], strict=True)))

    return Workload(
        workload.module,
        batched(workload.example),
        batched(workload.unseen),
        *(list(map(batched, data)) for data in (workload.calibration, workload.held_out)),
    )


def multiply_adds(workload: Workload) -> int:
    """Those of the matrix products and convolutions, as PyTorch counts them in eager mode."""
    # The counter cannot see inside the CPU's fused attention, or oneDNN's LSTM.
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with (
        torch.no_grad(),
        sdpa_kernel(SDPBackend.MATH),
        unfused,
        FlopCounterMode(display=False) as counter,
    ):
        workload.module(*workload.example)
    return counter.get_total_flops() // 2


# Not every peer takes transformers' keyword arguments and output classes, so none is given them.
class Wrapper(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


class Classifier(Wrapper):
    def forward(self, pixel_values: Tensor) -> Any:
        return self.model(pixel_values=pixel_values).logits


class Encoder(Wrapper):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Decoder(Wrapper):
    def forward(self, input_ids: Tensor) -> Any:
        return self.model(input_ids=input_ids, use_cache=False).logits


class Backbone(Wrapper):
    def forward(self, pixel_values: Tensor) -> Any:
        return self.model(pixel_values=pixel_values).last_hidden_state


class Speech(Wrapper):
    def forward(self, input_values: Tensor) -> Any:
        return self.model(input_values=input_values).last_hidden_state


def mobilenetv2() -> Workload:
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    return settled(Classifier(transformers.MobileNetV2ForImageClassification(config)))


def detector() -> Workload:
    return settled(networks.Detector(), 640)


def unet() -> Workload:
    return settled(networks.UNet(), 256)


def efficientnet() -> Workload:
    """B0, which has a squeeze-and-excite gate in each block."""
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    config = transformers.EfficientNetConfig(image_size=224, num_labels=1000, **sizes)
    model = transformers.EfficientNetForImageClassification(config)
    # The same mean. As a window that overhangs the image, it makes the peers fail or crawl.
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    for module in model.modules():  # Its own initial scales are so small that epsilon wins.
        if isinstance(module, nn.BatchNorm2d | nn.Conv2d):
            module.reset_parameters()
    return settled(Classifier(model))


def swin() -> Workload:
    config = transformers.SwinConfig(num_labels=1000)
    return on_photographs(Classifier(transformers.SwinForImageClassification(config)))


def segformer() -> Workload:
    config = transformers.SegformerConfig(num_labels=19)
    return settled(Classifier(transformers.SegformerForSemanticSegmentation(config)), 512)


def wav2vec2() -> Workload:
    """The base model, on three seconds of tones that glide and fade."""
    seconds = torch.arange(48_000) / 16_000

    def sound() -> Inputs:
        pitch, glide, pulse = torch.rand(3, 12, 1)
        tones = torch.sin(12_000 * pitch * seconds * (1 + glide * seconds / 6))
        return ((tones * torch.sin(20 * pulse * seconds) ** 2).sum(0, keepdim=True) / 2,)

    model = Speech(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()))
    data = ([sound() for _ in range(count)] for count in (CALIBRATION_SIZE, HELD_OUT_SIZE))
    return Workload(model, sound(), sound(), *data)


def modernbert() -> Workload:
    """Three layers, of which two have a sliding window, on 2,048 tokens."""
    model = transformers.ModernBertModel(transformers.ModernBertConfig(num_hidden_layers=3))
    ids = manual(2048)
    # With more padding than a window, some tokens see no key, and the engines differ on those.
    rows = [(x, (torch.arange(2048) < 2040 - n % 48).long()[None]) for n, x in enumerate(ids)]
    return Workload(Encoder(model), rows[0], rows[-1], rows[0::2], rows[1::2])


def lstm() -> Workload:
    rows = [(x,) for x in manual(128)[: CALIBRATION_SIZE + HELD_OUT_SIZE]]
    return Workload(networks.Tagger(30_522), rows[0], rows[-1], rows[0::2], rows[1::2])


def manual(length: int) -> list[Tensor]:
    """Python's manual in BERT's tokens, cut into rows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    ids = tokenizer(" ".join(topics.values()), return_tensors="pt")["input_ids"]
    return list(ids.split(length, 1)[:-1])


def regnet() -> Workload:
    config = transformers.RegNetConfig(num_labels=1000)
    return settled(Classifier(transformers.RegNetForImageClassification(config)))


def dinov2() -> Workload:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return on_photographs(Backbone(model))


def distilbert() -> Workload:
    name = "distilbert/distilbert-base-uncased"
    return on_sentences(name, transformers.AutoModel.from_pretrained(name))


def settled(model: nn.Module, side: int = 224) -> Workload:
    """With a new model's statistics the activations vanish, and any result would look right."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    names = ("astronaut.png", "coffee.png", "ihc.png", "motorcycle_left.png", "rocket.jpg")
    batch = torch.cat([photograph(name, side) for name in names])
    with torch.no_grad():
        model.train()(torch.cat([batch, batch.flip(-1)]))
    return on_photographs(model, side)


def resnet50() -> Workload:
    return on_photographs(pretrained_classifier("microsoft/resnet-50"))


def pretrained_classifier(name: str) -> nn.Module:
    return Classifier(transformers.AutoModelForImageClassification.from_pretrained(name))


def minilm() -> Workload:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return on_sentences(name, transformers.AutoModel.from_pretrained(name, add_pooling_layer=False))


def on_sentences(name: str, model: Any) -> Workload:
    def sentence(length: int) -> Inputs:
        mask = (torch.arange(128) < length).long()[None]
        return torch.randint(model.config.vocab_size, (1, 128)) * mask, mask

    # The padding differs, so an engine that took the mask for a constant fails the check.
    texts = passages(name, 128, ("input_ids", "attention_mask"))
    return Workload(Encoder(model), sentence(120), sentence(97), *texts)


def distilgpt2() -> Workload:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    example, unseen = (torch.randint(model.config.vocab_size, (1, 64)) for _ in range(2))
    return Workload(Decoder(model), (example,), (unseen,), *passages(name, 64, ("input_ids",)))


def vit() -> Workload:
    return on_photographs(pretrained_classifier("google/vit-base-patch16-224"))


def on_photographs(model: nn.Module, side: int = 224) -> Workload:
    seen = (
        "astronaut.png",
        "coffee.png",
        "ihc.png",
        "motorcycle_left.png",
        "camera.png",
        "grass.png",
        "retina.jpg",
        "coins.png",
    )
    unseen = ("chelsea.png", "rocket.jpg", "hubble_deep_field.jpg", "gravel.png")
    return Workload(
        model,
        (photograph("astronaut.png", side),),
        (photograph("chelsea.png", side),),
        crops(seen, CALIBRATION_SIZE, side),
        crops(unseen, HELD_OUT_SIZE, side),
    )


def crops(names: tuple[str, ...], count: int, side: int) -> list[Inputs]:
    draw = random.Random(0)
    return [(photograph(names[number % len(names)], side, draw),) for number in range(count)]


def passages(model: str, length: int, keys: tuple[str, ...]) -> tuple[list[Inputs], list[Inputs]]:
    """The starts of topics in Python's own manual."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 8 * length]
    tokens = (
        tokenizer(text, max_length=length, truncation=True, return_tensors="pt") for text in texts
    )
    inputs = [tuple(each[key] for key in keys) for each in tokens]
    return inputs[:CALIBRATION_SIZE], inputs[CALIBRATION_SIZE:][:HELD_OUT_SIZE]


def photograph(name: str, side: int = 224, draw: random.Random | None = None) -> Tensor:
    """A photograph of scikit-image's, or a random square of it: 1x3xSIDExSIDE, from -1 to 1."""
    pixels = torch.atleast_3d(torch.from_numpy(imread(str(files("skimage.data") / name)))).expand(
        -1, -1, 3
    )
    if draw:
        crop = int(min(pixels.shape[:2]) * draw.uniform(0.5, 1))
        top, left = (draw.randint(0, extent - crop) for extent in pixels.shape[:2])
        pixels = pixels[top : top + crop, left : left + crop]
    image = pixels.permute(2, 0, 1)[None] / 127.5 - 1
    resized: Tensor = nn.functional.interpolate(image, side, mode="bilinear", antialias=True)
    return resized.clone(memory_format=torch.contiguous_format)


MODELS: dict[str, Callable[[], Workload]] = {
    make.__name__: make for make in (mobilenetv2, resnet50, minilm, distilgpt2, vit)
}
# One of each further kind that users bring. They check that the compiler's rules are general.
_IMAGES = (regnet, dinov2, detector, unet, efficientnet, swin, segformer)
UNTUNED = {make.__name__: make for make in (*_IMAGES, distilbert, modernbert, wav2vec2, lstm)}
