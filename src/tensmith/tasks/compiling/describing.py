"""Describes an encoder's task from its files, for either front end."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.errors import TensmithError
from tensmith.models.kinds import architecture_of, is_for_ranking
from tensmith.models.repository import Repository
from tensmith.models.sentence import POOLING_FLAGS, Head, Pipeline, bare_head, labels_of
from tensmith.tasks.building import Order
from tensmith.tasks.descriptions import (
    ClassifierDescription,
    EmbedderDescription,
    EncoderDescription,
    RerankerDescription,
)
from tensmith.tasks.encoding.encoder import feed_of
from tensmith.tasks.encoding.inputs import pixels_for, tokens_for
from tensmith.tasks.encoding.tokens import TextSplitter, blocks_of

MOST_TEXTS, USUAL_SHAPE = 512, (2, 128)  # of a call
USUAL_LIMIT = 512  # tokens, for a model that states none
_MOST_SAMPLES = 256  # to calibrate on
_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForImageClassification")


def check_task(repository: Repository, config: Mapping[str, Any], task: str) -> None:
    name = architecture_of(config) or "model of no stated architecture"
    is_classifier = any(head in name for head in _HEADS)
    if task == "classifier" and not is_classifier:
        problem = "has no head that classifies texts, tokens or images"
    elif task == "reranker" and not is_for_ranking(config):
        problem = "does not give one score for a pair" + ": use a Classifier" * is_classifier
    else:
        return
    raise TensmithError(f"{repository.location} is a {name}, which {problem}")


def choose_head(pipeline: Pipeline | None, config: Mapping[str, Any], order: Order) -> Head:
    head = (pipeline and pipeline.head) or bare_head(config)
    if (mode := order.options.get("pooling")) is None:
        return head
    if not isinstance(mode, str) or mode not in POOLING_FLAGS:
        raise TensmithError(f"pooling must be one of {', '.join(POOLING_FLAGS)}, got {mode!r}")
    if pipeline:
        raise TensmithError(f"the model's files give its pooling ({head}): leave out pooling=")
    return Head((mode,))


def describe(
    task: str, config: Mapping[str, Any], pipeline: Pipeline | None, **given: Any
) -> EncoderDescription:
    """As transformers' pipelines have it for a classifier, and else sentence-transformers."""
    if task == "classifier":
        labels, problem = labels_of(config), config.get("problem_type")
        is_each = problem == "multi_label_classification" or len(labels) == 1
        function = "none" if problem == "regression" else "sigmoid" if is_each else "softmax"
        return ClassifierDescription(labels=labels, function=function, **given)
    about = (EmbedderDescription if task == "embedder" else RerankerDescription)(**given)
    if pipeline is None:
        return about
    if pipeline.lower_case:
        about = replace(about, tokenizer=_lower_casing(about.tokenizer or ""))
    return replace(about, prompt=pipeline.prompt, prompts=pipeline.named_prompts)


def _lower_casing(tokenizer: str) -> str:
    from tokenizers import Tokenizer, normalizers

    own = Tokenizer.from_str(tokenizer)
    own.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), *filter(None, [own.normalizer])]
    )
    return str(own.to_str())


def calibration_feeds(
    about: EncoderDescription, order: Order
) -> list[dict[str, np.ndarray]] | None:
    """One for each of the user's samples."""
    if (data := order.options.get("calibration")) is None:
        return None
    if isinstance(data, str):
        raise TensmithError("calibration must be a list of inputs, and not one")
    samples = next(itertools.chain(blocks_of(data, "calibration sample", _MOST_SAMPLES), [[]]))
    return list(_feeds(about, samples))


def _feeds(about: EncoderDescription, samples: list[Any]) -> Iterator[dict[str, np.ndarray]]:
    if recipe := getattr(about, "image", None):
        yield from ({"pixel_values": pixels_for(recipe, [x])} for x in samples)
    else:
        items = tokens_for(TextSplitter(about), samples, about.prompt)
        yield from (feed_of([x], about.has_segments) for x in items if x.ids)
