"""Tells from a model's files which task it is for."""

from collections.abc import Mapping
from typing import Any

from tensmith.models.repository import Repository
from tensmith.models.sentence import labels_of

# By the end of an architecture's name. The first that fits counts.
_TASKS = {
    ("WhisperForConditionalGeneration", "ForCTC"): "transcriber",
    ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MarianMTModel"): "generator",
    ("ForSequenceClassification", "ForTokenClassification"): "classifier",
    ("ForImageClassification", "ForImageClassificationWithTeacher"): "classifier",
    ("Model", "ForMaskedLM"): "embedder",
}


def architecture_of(config: Mapping[str, Any]) -> str:
    if "pretrained_cfg" in config and not config.get("architectures"):  # as timm writes it
        return "TimmWrapperForImageClassification"
    return str((config.get("architectures") or [""])[0])


def kind_of(repository: Repository) -> str | None:
    if repository.file("", "modules.json", must_know=False):
        overall = repository.json("", "config_sentence_transformers.json", must_know=False) or {}
        if overall.get("model_type") != "CrossEncoder":
            return "embedder"
    config = repository.json("", "config.json") or {}
    name = architecture_of(config)
    if is_for_ranking(config):
        return "reranker"
    return next((task for ends, task in _TASKS.items() if name.endswith(ends)), None)


def is_for_ranking(config: Mapping[str, Any]) -> bool:
    is_scorer = architecture_of(config).endswith("ForSequenceClassification")
    return is_scorer and len(labels_of(config)) == 1
