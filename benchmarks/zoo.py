"""Architectures beyond the five that are compared with peers, with random weights.

Each is built from its config: small for the tests, and at a published size for the benchmark.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

Recipe = Callable[[bool], tuple[nn.Module, dict[str, Any]]]
ARCHITECTURES: dict[str, Recipe] = {}

_SMALL_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}


def load(name: str, small: bool) -> tuple[nn.Module, dict[str, Any]]:
    """The model and its keyword arguments."""
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name](small)
    return settled(model, inputs), inputs


def settled(model: nn.Module, inputs: dict[str, Any]) -> nn.Module:
    """With a new model's statistics the activations vanish, and any result would look right."""
    norms = [x for x in model.modules() if isinstance(x, nn.BatchNorm1d | nn.BatchNorm2d)]
    model.eval().requires_grad_(False)
    if norms:
        for norm in norms:
            norm.reset_parameters()
            norm.train().momentum = 1.0
        model(**{key: torch.randn(3, *x.shape[1:]) for key, x in inputs.items()})
    return model.eval()


def architecture(recipe: Recipe) -> Recipe:
    ARCHITECTURES[recipe.__name__] = recipe
    return recipe


def image(side: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(1, 3, side, side)}


def text(length: int) -> dict[str, Any]:
    mask = (torch.arange(length) < length - 2).long()[None]
    return {"input_ids": torch.randint(3, 99, (1, length)), "attention_mask": mask}


def choose(small: bool, settings: dict[str, Any]) -> dict[str, Any]:
    return settings if small else {}


@architecture
def convnext(small: bool) -> Any:
    sizes = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
    config = hf.ConvNextConfig(layer_scale_init_value=0.5, **choose(small, sizes))
    return hf.ConvNextForImageClassification(config), image(64 if small else 224)


@architecture
def regnet(small: bool) -> Any:
    sizes = {"hidden_sizes": [16, 32], "depths": [1, 2], "groups_width": 8}
    config = hf.RegNetConfig(**choose(small, sizes))
    return hf.RegNetForImageClassification(config), image(48 if small else 224)


@architecture
def swin(small: bool) -> Any:
    sizes = {
        "image_size": 32,
        "embed_dim": 16,
        "depths": [2, 1],
        "num_heads": [2, 4],
        "window_size": 4,
    }
    config = hf.SwinConfig(**choose(small, sizes))
    return hf.SwinForImageClassification(config), image(32 if small else 224)


@architecture
def mobilevit(small: bool) -> Any:
    sizes = {"hidden_sizes": [16, 16, 24], "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32]}
    config = hf.MobileViTConfig(**choose(small, sizes))
    return hf.MobileViTForImageClassification(config), image(64 if small else 256)


@architecture
def detr(small: bool) -> Any:
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
    backbone = hf.ResNetConfig(out_features=["stage4"], **choose(small, stages))
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 7}
    sizes |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    config = hf.DetrConfig(backbone_config=backbone, **choose(small, sizes))
    return hf.DetrForObjectDetection(config), image(96 if small else 480)


@architecture
def yolos(small: bool) -> Any:
    tiny = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    config = hf.YolosConfig(**(_SMALL_ENCODER | {"image_size": [64, 96]} if small else tiny))
    return hf.YolosForObjectDetection(config), image(48 if small else 416)


@architecture
def segformer(small: bool) -> Any:
    sizes = {"hidden_sizes": [8, 16, 20, 32], "depths": [1, 1, 1, 1], "decoder_hidden_size": 16}
    config = hf.SegformerConfig(num_labels=19, **choose(small, sizes))
    return hf.SegformerForSemanticSegmentation(config), image(64 if small else 512)


@architecture
def upernet(small: bool) -> Any:
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
    features = [f"stage{n}" for n in (1, 2, 3, 4)]
    backbone = hf.ResNetConfig(out_features=features, **choose(small, stages))
    sizes = {"hidden_size": 16 if small else 512, "use_auxiliary_head": False, "num_labels": 19}
    config = hf.UperNetConfig(backbone_config=backbone, **sizes)
    return hf.UperNetForSemanticSegmentation(config), image(96 if small else 256)


@architecture
def deberta(small: bool) -> Any:
    base = {
        "hidden_size": 384,
        "num_hidden_layers": 12,
        "num_attention_heads": 6,
        "intermediate_size": 1536,
    }
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
    config = hf.DebertaV2Config(vocab_size=99, **relative, **(_SMALL_ENCODER if small else base))
    return hf.DebertaV2Model(config), text(19 if small else 128)


@architecture
def t5(small: bool) -> Any:
    sizes = {
        "vocab_size": 99,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
    }
    inputs = text(19 if small else 128) | {
        "decoder_input_ids": text(7 if small else 32)["input_ids"]
    }
    model = hf.T5ForConditionalGeneration(hf.T5Config(**choose(small, sizes)))
    return model, inputs | {"use_cache": False}


@architecture
def whisper(small: bool) -> Any:
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 30}
    sizes |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    config = hf.WhisperConfig(**choose(small, sizes))
    features = torch.randn(1, 80, 2 * config.max_source_positions)
    inputs = {"input_features": features, "decoder_input_ids": text(8)["input_ids"]}
    return hf.WhisperForConditionalGeneration(config), inputs | {"use_cache": False}


@architecture
def wav2vec2(small: bool) -> Any:
    sizes = _SMALL_ENCODER | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**choose(small, sizes)))
    return model, {"input_values": torch.randn(1, 4000 if small else 48000)}


def _decoder(small: bool) -> dict[str, Any]:
    if small:
        return _SMALL_ENCODER | {"vocab_size": 99, "num_key_value_heads": 2, "head_dim": 8}
    sizes = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536, "head_dim": 64}
    return sizes | {"vocab_size": 49152, "num_attention_heads": 9, "num_key_value_heads": 3}


@architecture
def llama(small: bool) -> Any:
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_decoder(small)))
    return model, text(19 if small else 64) | {"use_cache": False}


@architecture
def gemma2(small: bool) -> Any:
    model = hf.Gemma2ForCausalLM(hf.Gemma2Config(sliding_window=8, **_decoder(small)))
    return model, text(19 if small else 64) | {"use_cache": False}
