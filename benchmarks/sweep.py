"""Looks for cliffs: transformers' architectures, shallow and with random weights, beside eager.

It fails if one is wrong. One that is refused is a row of the table.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import tensmith
from benchmarks import zoo
from tensmith.cli.timing import burst, wait_until_idle
from tensmith.frontends.torch.calling.comparison import peak_error
from tensmith.frontends.torch.internals import tree_leaves

ENCODERS = """albert bert big_bird convbert deberta deberta-v2 distilbert electra ernie esm flaubert
    fnet layoutlm megatron-bert mobilebert modernbert mpnet nystromformer rembert roberta roformer
    squeezebert xlm xlnet"""
DECODERS = """bloom codegen cohere falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neox
    gptj granite llama mamba mistral mixtral mpt olmo2 opt phi phi3 qwen2 qwen3 qwen3_moe rwkv
    stablelm starcoder2"""
TRANSLATORS = "bart blenderbot-small longt5 m2m_100 marian mt5 pegasus t5"
VISION = """beit bit clip_vision_model convnext convnextv2 cvt deit dinov2 dpt efficientnet focalnet
    glpn hiera levit mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2 poolformer pvt pvt_v2 regnet
    resnet segformer siglip_vision_model swiftformer swin swinv2 vit yolos"""
SPEECH = "data2vec-audio hubert sew unispeech-sat wav2vec2 wav2vec2-conformer wavlm"
NAMES = f"{ENCODERS} {DECODERS} {TRANSLATORS} {VISION} {SPEECH}".split()

LAYERS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
# The defaults of decoders are those of their 7B models.
NARROW = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 1408, "ffn_dim": 1408}
NARROW |= {"num_key_value_heads": 2, "head_dim": 64, "word_embed_proj_dim": 512}
NARROW |= {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
NARROW |= {"moe_intermediate_size": 256, "attention_hidden_size": 512, "ffn_hidden_size": 2048}
TOLERANCE, TURNS = 1e-4, 3


def configure(name: str) -> Any:
    default = hf.AutoConfig.for_model(name)
    changes: dict[str, Any] = dict.fromkeys(LAYERS, 2)
    if hasattr(default, "depths"):
        changes = {"depths": [min(depth, 2) for depth in default.depths]}
    if name in (*DECODERS.split(), "albert", "flaubert", "xlm"):
        changes |= NARROW
    changes |= {"vocab_size": 4000, "pad_token_id": 0, "backbone_out_indices": [0, 1]}
    if name == "efficientnet":  # B0
        changes |= {"width_coefficient": 1.0, "depth_coefficient": 0.5, "hidden_dim": 1280}
        changes |= {"image_size": 224}
    own = {default.attribute_map.get(key, key): value for key, value in changes.items()}
    settings = {key: value for key, value in own.items() if key in vars(default)}
    return hf.AutoConfig.for_model(name, **settings)


def load(name: str) -> tuple[nn.Module, dict[str, Any]]:
    torch.manual_seed(0)
    config = configure(name)
    model = hf.AutoModel.from_config(config)
    if name in VISION.split():
        side = getattr(config, "image_size", 224)
        inputs: dict[str, Any] = zoo.image(side if isinstance(side, int) else side[0])
    elif name in SPEECH.split():
        inputs = {"input_values": torch.randn(1, 32000)}
    else:
        inputs = zoo.text(128)
        if name in TRANSLATORS.split():
            inputs["decoder_input_ids"] = zoo.text(32)["input_ids"]
        if name not in ENCODERS.split():
            inputs["use_cache"] = False
    return zoo.settled(model, inputs), inputs


def row(name: str) -> tuple[str, bool]:
    """Its cells, and whether it is wrong."""
    model, inputs = load(name)
    model(**inputs)  # RWKV rescales its weights in its first call.
    start = time.perf_counter()
    try:
        fast = tensmith.compile(model, example_kwargs=inputs)
    except tensmith.TensmithError as error:
        return f"Refused: {' '.join(str(error).split())[:240]}", False
    seconds = time.perf_counter() - start
    unseen = {key: x.flip(-1) if "mask" not in key else x for key, x in _tensors(inputs).items()}
    calls = [partial(f, **inputs | unseen) for f in (model, fast)]
    wanted, got = ([x for x in tree_leaves(f()) if isinstance(x, Tensor)] for f in calls)
    error = max(peak_error(*pair) for pair in zip(got, wanted, strict=True))
    pairs = [[_time(call) for call in calls] for _ in range(TURNS)]
    ours, ratio = (statistics.median(x) for x in zip(*((b, a / b) for a, b in pairs), strict=True))
    return f"{ours * 1e3:.1f} | {ratio:.2f} | {error:.0e} | {seconds:.0f}", not error < TOLERANCE


def _tensors(inputs: dict[str, Any]) -> dict[str, Tensor]:
    return {key: x for key, x in inputs.items() if isinstance(x, Tensor)}


def _time(call: Any) -> float:
    wait_until_idle()
    return statistics.median(burst(call))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="transformers' model types")
    hf.logging.set_verbosity_error()
    print(
        "| Architecture | Ours, ms | Eager's time / ours | Error | Build, s |\n" + "|---" * 5 + "|"
    )
    wrong = []
    with torch.no_grad():
        for name in parser.parse_args().names:
            cells, is_wrong = row(name)
            print(f"| {name} | {cells} |", flush=True)
            wrong += [name] * is_wrong
    if wrong:
        print("Wrong:", *wrong)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
