"""Compiles an embedder, a reranker or a classifier from its definition in transformers."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from tensmith import api
from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.models import checkpoint, texts
from tensmith.models.blame import blaming
from tensmith.models.huggingface import narrow_forward
from tensmith.models.kinds import kind_of
from tensmith.models.language.importing import agree
from tensmith.models.repository import Repository
from tensmith.models.sentence import cross_encoder_activation, read_pipeline
from tensmith.models.sentence_encoder import SentenceEncoder
from tensmith.models.subject import Files
from tensmith.runtime.artifact import Artifact
from tensmith.tasks.building import Order
from tensmith.tasks.compiling.describing import (
    MOST_TEXTS,
    USUAL_LIMIT,
    USUAL_SHAPE,
    calibration_feeds,
    check_task,
    choose_head,
    describe,
)
from tensmith.tasks.descriptions import EncoderDescription, RerankerDescription


def compile_encoder(repository: Repository, order: Order) -> Artifact:
    with blaming(f"cannot load {repository.location}"), checkpoint.quietly():
        modules = repository.json("", "modules.json")
        pipeline = modules and read_pipeline(repository, modules)
        folder, overrides = (pipeline.folder, pipeline.config_overrides) if pipeline else ("", {})
        config = checkpoint.load_config(repository, folder, overrides)
        check_task(repository, config.to_dict(), order.task)
        loader = checkpoint.network_class(config, with_head=order.task != "embedder")
        network, missing = checkpoint.load_network(repository, folder, config, loader)
        about = _describe(files := Files(repository, pipeline, network), order)
    with blaming("the model fails in eager PyTorch"), torch.no_grad():
        model, example, shapes = _for_task(files, about, order)
        checkpoint.check_unused(repository.location, network, missing, lambda: model(**example))
    feeds = calibration_feeds(about, order)
    compiled: Any = api.compile(
        model,
        tuple(example.values()),
        dynamic_shapes=shapes and [shapes] * len(example),
        precision=about.precision,
        target=order.target,
        calibration=feeds and [{name: x[name] for name in example} for x in feeds],
        freeze=True,
    )
    artifact: Artifact = compiled._artifact()
    return replace(artifact, attachments=about.attachments())


def describe_plain(files: Files, precision: str) -> EncoderDescription | None:
    """For a file from `tensmith compile`, whose code has any prompt and activation in it."""
    repository, pipeline, network = files
    task, config = kind_of(repository), network.config.to_dict()
    activation = task != "embedder" and cross_encoder_activation(repository, pipeline, config)
    is_whole = {
        "embedder": bool(pipeline),
        "classifier": activation in (None, "Identity"),
        "reranker": True,
    }
    if task is None or not is_whole.get(task) or network.config.is_encoder_decoder:
        return None
    with blaming(f"cannot describe {repository.location}"):
        about = _describe(files, Order(task, precision))
    if isinstance(about, RerankerDescription):
        return replace(about, function="none" if activation else "sigmoid")
    return replace(about, prompt="")


def _describe(files: Files, order: Order) -> EncoderDescription:
    repository, pipeline, network = files
    folder = pipeline.folder if pipeline else ""
    config = network.config.to_dict() | {"id2label": network.config.id2label}  # as timm's lacks
    given: dict[str, Any] = {"precision": order.precision or "fp32"}
    if network.main_input_name == "pixel_values" and order.task == "classifier":
        require("PIL", "images", "a model of images")
        from tensmith.tasks.compiling.image_recipes import checked_recipe

        processor = checkpoint.load_image_processor(repository)
        recipe = checked_recipe(processor, config.get("num_channels", 3))
        return describe(order.task, config, pipeline, image=asdict(recipe), **given)
    if network.main_input_name != "input_ids":
        raise TensmithError(
            f"{repository.location} is a {type(network).__name__}, and takes no text"
        )
    if (tokenizer := checkpoint.load_tokenizer(repository, folder)) is None:
        raise TensmithError(
            f"{repository.location} has no tokenizer: add it with tokenizer.save_pretrained(FOLDER)"
        )
    takes_segments = "token_type_ids" in inspect.signature(network.forward).parameters
    return describe(
        order.task,
        config,
        pipeline,
        tokenizer=checkpoint.serialised(tokenizer),
        max_length=texts.length_limit(repository, network, pipeline, True) or USUAL_LIMIT,
        truncation_side=tokenizer.truncation_side,
        has_segments=takes_segments and "token_type_ids" in tokenizer.model_input_names,
        **given,
    )


def _for_task(
    files: Files, about: EncoderDescription, order: Order
) -> tuple[nn.Module, dict[str, Tensor], Mapping[int, Any] | None]:
    """A module that gives one tensor, its example, and the dynamic axes of each input."""
    model = network = files.network
    config, parameters = network.config.to_dict(), inspect.signature(network.forward).parameters
    fixed, activation = {"use_cache": False} if "use_cache" in parameters else {}, "Identity"
    if recipe := getattr(about, "image", None):
        narrow_forward(model, ["pixel_values"], {}, nn.Identity())
        return model, {"pixel_values": torch.zeros(1, len(recipe["scale"]), *recipe["crop"])}, None
    rows, length = USUAL_SHAPE[0], min(USUAL_SHAPE[1], about.max_length)
    ids = _probe(network.config.get_text_config(), rows, length)
    example = {"input_ids": ids} | ({"token_type_ids": ids * 0} if about.has_segments else {})
    if order.task == "embedder":
        head = choose_head(files.pipeline, config, order)
        model, fixed = SentenceEncoder(network, head).eval(), {}
        example |= {} if head.pools_prompt else {"pooling_mask": torch.ones_like(ids)}
    elif order.task == "reranker":
        activation = cross_encoder_activation(files.repository, files.pipeline, config) or "Sigmoid"
    # A decoder finds each text's last token by the padding. BART and T5 find it by the end tokens,
    # of which all texts of a call must have as many. So these classifiers take only one.
    finds_end = config.get("pad_token_id") is None or network.config.is_encoder_decoder
    is_single = order.task != "embedder" and finds_end
    example = {name: x[: 1 if is_single else rows].clone() for name, x in example.items()}
    if "attention_mask" in parameters and _makes_its_own_mask(network, ids[:1]):
        example["attention_mask"] = torch.ones_like(example["input_ids"])
    last = None if order.task == "embedder" else getattr(nn, activation)()
    narrow_forward(model, list(example), fixed, last)
    axes = {0: Dim("batch", min=1, max=MOST_TEXTS), 1: Dim("length", min=1, max=about.max_length)}
    return model, example, {1: axes[1]} if is_single else axes


def _probe(config: Any, rows: int, length: int) -> Tensor:
    """Tokens with a padding token among them, and a text's usual end."""
    ids: Tensor = (torch.arange(rows * length).reshape(rows, length) * 37 + 11) % config.vocab_size
    for place, name in ((1, "pad_token_id"), (-1, "eos_token_id")):
        if isinstance(token := getattr(config, name, None), int) and 0 <= token < config.vocab_size:
            ids[ids == token], ids[:, place] = 10, token
    return ids


def _makes_its_own_mask(network: Any, ids: Tensor) -> bool:
    """From the tokens, where it is given none, as XLM does."""
    masked = network(input_ids=ids, attention_mask=torch.ones_like(ids))[0]
    return not agree(network(input_ids=ids)[0], masked)
