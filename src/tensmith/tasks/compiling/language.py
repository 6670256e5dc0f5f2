"""Compiles a language model, and attaches what generating needs beside the code."""

import copy
from dataclasses import replace
from typing import Any

import torch
import transformers

from tensmith import pipeline
from tensmith.core import hooks
from tensmith.errors import TensmithError
from tensmith.graph.kv_cache import MOST_PAGES
from tensmith.graph.ops.decoding import PAGE
from tensmith.models.checkpoint import serialised
from tensmith.models.language.decoder import decoder_program
from tensmith.models.language.encoder_decoder import encoder_decoder_program
from tensmith.models.language.loading import LanguageModel
from tensmith.options import Options, read_options
from tensmith.quant.calibrator import Calibrator
from tensmith.runtime.artifact import Artifact
from tensmith.tasks.building import Order
from tensmith.tasks.descriptions import GeneratorDescription


def compile_own(network: Any, order: Order) -> Artifact:
    """A model that the user has loaded, which stays as it is."""
    if not isinstance(network, transformers.GenerationMixin):
        raise TensmithError(
            "expected a model's name, a path or a transformers model that generates, got "
            f"{type(network).__name__}"
        )
    own: Any = network
    if any(x.dtype != torch.float32 or not x.is_cpu for x in own.parameters()):
        own = copy.deepcopy(own).to("cpu", torch.float32)
    return compile_model(LanguageModel(own, order.options.get("tokenizer")), order)


def compile_model(model: LanguageModel, order: Order) -> Artifact:
    network, config = model.network, model.network.config
    precision = order.precision or ("int8" if model.is_quantised else "fp32")
    description = _describe(model, precision)
    options = decoder_options(precision, order.target)
    options.target.check_tools()
    make = encoder_decoder_program if config.is_encoder_decoder else decoder_program
    with hooks.around_build():
        artifact = pipeline.compile(make(network, description.context, options), options).artifact()
    return replace(artifact, attachments=description.attachments())


def decoder_options(precision: str, target: str) -> Options:
    options = read_options(precision=precision, target=target)
    recipe = replace(options.calibrator.asked, int8_in_groups=True, range_check=False)
    return replace(options, calibrator=Calibrator(recipe))


def _describe(model: LanguageModel, precision: str) -> GeneratorDescription:
    network, tokenizer = model.network, model.tokenizer
    settings = {k: v for k, v in network.generation_config.to_dict().items() if v is not None}
    ends = settings.get("eos_token_id", getattr(tokenizer, "eos_token_id", None))
    ends = [ends] if isinstance(ends, int) else ends or []
    # A config that was made with a smaller vocabulary may still name its family's end token.
    vocabulary = range(network.config.get_text_config(decoder=True).vocab_size)
    settings["eos_token_id"] = sorted(x for x in {*ends, *model.further_ends} if x in vocabulary)
    if network.config.is_encoder_decoder:
        settings.setdefault("decoder_start_token_id", settings.get("bos_token_id"))
    description = GeneratorDescription(
        precision=precision,
        context=_longest_context(network.config),
        page=PAGE,
        generation_config=settings,
    )
    if tokenizer is None:
        return description
    template = tokenizer.chat_template
    return replace(
        description,
        tokenizer=serialised(tokenizer),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={k: v for k, v in tokenizer.special_tokens_map.items() if type(v) is str},
    )


def _longest_context(config: Any) -> int:
    """Past its original length, LongRoPE changes the positions of all earlier tokens."""
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    limits = (
        getattr(config, "max_position_embeddings", None),
        rope.get("original_max_position_embeddings") if is_long else None,
        MOST_PAGES * PAGE,
    )
    return min(int(x) for x in limits if x and x > 0)
