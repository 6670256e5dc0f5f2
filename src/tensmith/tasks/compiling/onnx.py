"""Compiles an embedder, a reranker or a classifier from an ONNX file, with no PyTorch.

The file has only the transformer, so what a sentence-transformers pipeline adds is built here.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tensmith import pipeline as compiler
from tensmith.core import hooks
from tensmith.core.dtypes import FLOAT32, INT64
from tensmith.core.extras import require
from tensmith.core.origin import Origin
from tensmith.core.terms import Term
from tensmith.core.trees import FORWARD, Tree
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.frontends.onnx.builder import NeedsValues
from tensmith.frontends.onnx.importer import import_program
from tensmith.frontends.onnx.inputs import Extent, Request, required_inputs
from tensmith.frontends.onnx.reading import OnnxFile, read
from tensmith.graph import formulas, ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.program import Entry, Program
from tensmith.graph.rewrite import rewrite
from tensmith.models.repository import NoSuchModel, Repository, refusal
from tensmith.models.sentence import (
    Dense,
    Head,
    Pipeline,
    cross_encoder_activation,
    labels_of,
    read_pipeline,
)
from tensmith.models.sources import is_hub_name
from tensmith.options import read_options
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.manifest import SizeRange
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
from tensmith.tasks.descriptions import EncoderDescription

_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "position_ids", "pixel_values")
_OUTPUTS = ("logits", "token_embeddings", "last_hidden_state")
# Each takes one range for a whole batch, on which a text's result would then depend.
_ACROSS_A_BATCH = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "Identity": lambda x: x,
    "Tanh": lambda x: x.call("tanh"),
    "ReLU": lambda x: x.call("maximum", 0),
    "GELU": lambda x: formulas.gelu(x, by_tanh=False),
    "SiLU": lambda x: x * formulas.sigmoid(x),
    "Sigmoid": formulas.sigmoid,
}


def compile_onnx(repository: Repository, path: Path, order: Order) -> Artifact:
    config, file = repository.json("", "config.json") or {}, read(path)
    check_task(repository, config, order.task)
    is_pooled = order.task == "embedder" and _has_output(file, "sentence_embedding")
    pipeline = _pipeline(repository, config, order, is_pooled)
    about = _describe(repository, file, config, pipeline, order)
    options = read_options(precision=about.precision, target=order.target)
    options.target.check_tools()
    request = _request(file, about, is_pooled)
    try:
        graph = import_program(file, request, options.target).program.entries[FORWARD].graph
    except NeedsValues:
        raise TensmithError(f"{path.name} takes sizes from its inputs' values") from None
    g = GraphBuilder.continuing(graph := _without_padding(graph))
    g.origins = (Origin("head"),)
    result = g.cast(graph.outputs[0], FLOAT32)
    if order.task != "embedder" and result.shape[-1] != len(labels_of(config)):
        raise TensmithError(
            f"{path.name} gives {result.shape[-1]} scores, but its config.json has other labels"
        )
    if order.task == "reranker":
        name = cross_encoder_activation(repository, pipeline, config) or "Sigmoid"
        result = _ACTIVATIONS[name](g.term(result)).value
    elif order.task == "embedder" and result.rank == 3:
        if (head := choose_head(pipeline, config, order)).layer is not None:
            raise refusal(repository, "a pipeline that pools an inner layer, and an ONNX file")
        result = _embedding(g, result, head)
    elif "pooling" in order.options:
        raise TensmithError(f"{path.name} does its own pooling: leave out pooling=")
    entry = Entry.of(g.finish([result], graph.dimensions, graph.conditions))
    entry = replace(entry, results=Tree("tensor"), output_names=["output"])
    if feeds := calibration_feeds(about, order):
        batches = [{name: x[name] for name in entry.input_names} for x in feeds]
        options = read_options(precision=about.precision, target=order.target, calibration=batches)
    with hooks.around_build():
        artifact = compiler.compile(Program({FORWARD: entry}), options).artifact()
    return replace(artifact, attachments=about.attachments())


def _pipeline(
    repository: Repository, config: Mapping[str, Any], order: Order, is_pooled: bool
) -> Pipeline | None:
    """Its own, or that of the model which it was exported from, for exporters leave it behind."""
    if modules := repository.json("", "modules.json"):
        return read_pipeline(repository, modules)
    if order.task != "embedder" or is_pooled or "pooling" in order.options:
        return None
    if is_hub_name(name := str(config.get("_name_or_path"))):
        try:
            original = Repository(name)
            modules = original.json("", "modules.json")
            return read_pipeline(original, modules) if modules else None
        except NoSuchModel:
            pass
        except Exception as error:  # A failed request must not change the result.
            raise TensmithError(
                f"{repository.location} was exported from {name}, whose files say how it pools, "
                f"but: {str(error).partition(chr(10))[0]}\nOr pass pooling=, as 'mean' or 'cls'."
            ) from None
    warn_caller(
        f"{repository.location} does not say how it pools its tokens, so it gets what "
        "sentence-transformers would give it. If it was trained otherwise, pass pooling='cls'."
    )
    return None


def _describe(
    repository: Repository,
    file: OnnxFile,
    config: Mapping[str, Any],
    pipeline: Pipeline | None,
    order: Order,
) -> EncoderDescription:
    names = [x.name for x in required_inputs(file.proto)]
    if others := [name for name in names if name not in _INPUTS]:
        raise TensmithError(f"the ONNX file takes {others[0]!r}, which a task cannot supply")
    given: dict[str, Any] = {"precision": order.precision or "fp32"}
    if names == ["pixel_values"] and order.task == "classifier":
        require("PIL", "images", "a model of images")
        from tensmith.tasks.compiling.image_recipes import KNOWN, processor_name, recipe_of

        settings = repository.json("", "preprocessor_config.json") or {}
        if processor_name(settings) not in KNOWN:
            raise refusal(repository, f"the image processor {processor_name(settings)!r}")
        recipe = asdict(recipe_of(settings, config.get("num_channels", 3)))
        return describe(order.task, config, pipeline, image=recipe, **given)
    if "input_ids" not in names or not (tokenizer := repository.json("", "tokenizer.json")):
        raise TensmithError(f"{repository.location} needs a tokenizer.json, and to take input_ids")
    settings = repository.json("", "tokenizer_config.json") or {}
    stated = (pipeline and pipeline.max_length) or settings.get("model_max_length")
    limits = [int(x) for x in (stated, _positions(config)) if x and 0 < x < 1 << 30]
    return describe(
        order.task,
        config,
        pipeline,
        tokenizer=json.dumps(tokenizer),
        max_length=min(limits, default=USUAL_LIMIT),
        truncation_side=settings.get("truncation_side", "right"),
        has_segments="token_type_ids" in settings.get("model_input_names", names),
        **given,
    )


def _positions(config: Mapping[str, Any]) -> int | None:
    """RoBERTa and its kin count them from past the padding token."""
    count, kind = config.get("max_position_embeddings"), str(config.get("model_type"))
    is_shifted = "roberta" in kind or kind in ("camembert", "mpnet", "longformer", "luke")
    return count and count - is_shifted * ((config.get("pad_token_id") or 1) + 1)


def _has_output(file: OnnxFile, name: str) -> bool:
    return any(x.name == name for x in file.proto.graph.output)


def _request(file: OnnxFile, about: EncoderDescription, is_pooled: bool) -> Request:
    names = ("sentence_embedding",) if is_pooled else _OUTPUTS
    output = next((x for x in names if _has_output(file, x)), file.proto.graph.output[0].name)
    inputs = required_inputs(file.proto)
    if recipe := getattr(about, "image", None):
        return Request([output], {inputs[0].name: (1, len(recipe["scale"]), *recipe["crop"])})
    fixed = [[n if isinstance(n, int) else None for n in x.shape] for x in inputs]
    if any(shape not in ([None, None], [1, None]) for shape in fixed):
        raise TensmithError(
            "the ONNX file takes texts of one length only: export it with dynamic axes"
        )
    is_single = inputs[0].shape[0] == 1 or any(
        x.op_type in _ACROSS_A_BATCH for x in file.proto.graph.node
    )
    rows: Extent = 1 if is_single else SizeRange("batch", 1, MOST_TEXTS)
    shapes = {x.name: (rows, SizeRange("length", 1, about.max_length)) for x in inputs}
    return Request([output], shapes, examples=dict.fromkeys(shapes, USUAL_SHAPE))


def _without_padding(graph: Graph) -> Graph:
    """The mask is then all ones, and folds away."""

    def rule(g: GraphBuilder, node: Node, _: tuple[Node, ...]) -> Node | None:
        g.origins = node.origins or (Origin("input"),)
        match node.op:
            case ops.Input(name="attention_mask"):
                return g.full(node.shape, 1, node.dtype)
            case ops.Input(name="position_ids"):
                return g.broadcast(g.cast(g.iota(node.shape[1]), node.dtype), node.shape)
        return None

    return rewrite(graph, rule)


def _embedding(g: GraphBuilder, tokens: Node, head: Head) -> Node:
    rows, length, width = tokens.shape
    mask = g.full((1, length, 1), 1, FLOAT32)
    if not head.pools_prompt:
        given = g.input("pooling_mask", INT64, (rows, length))
        mask = g.reshape(g.cast(given, FLOAT32), (rows, length, 1))
    parts = (_pooled(g, mode, tokens, g.term(mask), head) for mode in head.pooling_modes)
    x = g.concat([g.reshape(part.value, (rows, width)) for part in parts], 1)
    for layer in head.after_pooling:
        if isinstance(layer, Dense):
            product = g.term(g.add(ops.MatMul(), x, g.constant(layer.weight.T.copy())))
            x = _ACTIVATIONS[layer.activation](product + g.term(g.constant(layer.bias))).value
        else:
            norm = g.term(g.reduce("add", g.apply("multiply", x, x), [1])).call("sqrt")
            x = (g.term(x) / norm.call("maximum", 1e-12)).value
    assert isinstance(x.shape[1], int)
    return g.slice(x, 1, 0, min(head.width or x.shape[1], x.shape[1]))


def _pooled(g: GraphBuilder, mode: str, tokens: Node, mask: Term, head: Head) -> Term:
    def total(x: Term) -> Term:
        return g.term(g.reduce("add", x.value, [1]))

    x, length = g.term(tokens), tokens.shape[1]
    if mode == "lasttoken" or (mode == "cls" and head.pools_prompt):
        return g.term(g.slice(tokens, 1, 0 if mode == "cls" else length - 1, 1))
    if mode == "max":
        return g.term(g.reduce("maximum", (mask > 0).pick(x, -math.inf).value, [1]))
    if mode == "cls":
        return total(x * g.term(g.add(ops.Scan("add", 1), mask.value)).equals(1).to(FLOAT32))
    weights = mask * (g.term(g.iota(length, 1)) + 1).to(FLOAT32) if mode == "weightedmean" else mask
    count = total(weights).call("maximum", 1e-9)
    return total(x * weights) / (count.call("sqrt") if "sqrt" in mode else count)
