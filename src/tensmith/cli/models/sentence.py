"""What a sentence-transformers model does after its transformer, read from its own files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tensmith.cli.models.repository import Repository
from tensmith.errors import TensmithError


def _first(tokens: Tensor, mask: Tensor) -> Tensor:
    return _total(tokens, mask * (mask.cumsum(1) == 1))


def _last(tokens: Tensor, mask: Tensor) -> Tensor:
    return _total(tokens, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)))


def _largest(tokens: Tensor, mask: Tensor) -> Tensor:
    return tokens.masked_fill(mask == 0, -torch.inf).amax(1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return _total(tokens, weights) / weights.sum(1).clamp(min=1e-9)


def _total_over_root(tokens: Tensor, mask: Tensor) -> Tensor:
    return _total(tokens, mask) / mask.sum(1).clamp(min=1e-9).sqrt()


def _mean_by_position(tokens: Tensor, mask: Tensor) -> Tensor:
    return _mean(tokens, mask * mask.cumsum(1))


def _total(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1)


# Each mode, the flag that asks for it in older files, and its meaning. Those files concatenate
# their modes in this order. The padding may be at either end.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("pooling_mode_cls_token", _first),
    "max": ("pooling_mode_max_tokens", _largest),
    "mean": ("pooling_mode_mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", _total_over_root),
    "weightedmean": ("pooling_mode_weightedmean_tokens", _mean_by_position),
    "lasttoken": ("pooling_mode_lasttoken", _last),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_EMBEDDING_TO_EMBEDDING = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}


@dataclass(frozen=True)
class Pipeline:
    folder: str  # of the transformer
    pooling_modes: tuple[str, ...]
    after_pooling: nn.Sequential
    width: int | None  # that the embedding is cut to
    remarks: tuple[str, ...]


class Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return nn.functional.normalize(embedding, dim=-1)


class SentenceEncoder(nn.Module):
    """From tokens to one embedding for each text."""

    def __init__(self, transformer: Any, pipeline: Pipeline) -> None:
        super().__init__()
        transformer.config.use_cache = False
        self.transformer = transformer
        self.poolings = [_POOLINGS[mode][1] for mode in pipeline.pooling_modes]
        self.after_pooling = pipeline.after_pooling
        self.width = pipeline.width

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.transformer(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask.unsqueeze(-1).to(tokens.dtype)
        pooled = torch.cat([pooling(tokens, mask) for pooling in self.poolings], dim=-1)
        embedding: Tensor = self.after_pooling(pooled)
        return embedding[:, : self.width] if self.width else embedding


def read_pipeline(repository: Repository) -> Pipeline | None:
    """None for a model that is a transformer and no more."""
    modules = repository.json("", "modules.json")
    if modules is None:
        return None
    overall = repository.json("", "config_sentence_transformers.json") or {}
    kinds = [_kind(module["type"]) for module in modules]
    if overall.get("model_type") == "CrossEncoder" and kinds == ["Transformer"]:
        return None
    for index, (kind, module) in enumerate(zip(kinds, modules, strict=True)):
        if kind not in (("Transformer",), ("Pooling",), ("Dense", "Normalize"))[min(index, 2)]:
            raise _refusal(repository, f"the module {module['type']} in place {index + 1}")
    if len(modules) < 2:
        raise _refusal(repository, "no pooling module")

    first, second, *later = (module["path"] for module in modules)
    settings = repository.json(first, "sentence_bert_config.json") or {}
    _expect(repository, settings, {"transformer_task": "feature-extraction"})
    _expect(repository, settings, {"module_output_name": "token_embeddings"})
    pooling = _settings(repository, second)
    _expect(repository, pooling, {"include_prompt": True})  # Only a tokenizer knows its length.
    layers = (
        (_dense if kind == "Dense" else _normalize)(repository, folder)
        for kind, folder in zip(kinds[2:], later, strict=True)
    )
    modes = _pooling_modes(repository, pooling)
    stages = ", ".join([f"{' and '.join(modes)} pooling", *map(str.lower, kinds[2:])])
    return Pipeline(
        folder=first,
        pooling_modes=tuple(modes),
        after_pooling=nn.Sequential(*layers),
        width=overall.get("truncate_dim"),
        remarks=(f"The result is the sentence embedding ({stages}).",),
    )


def _kind(path: str) -> str:
    """A class's name, if it is one of the package's own. They have moved about inside it."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path + "?"


def _pooling_modes(repository: Repository, settings: dict[str, Any]) -> Sequence[str]:
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if settings.get(flag)]
    stated = settings.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else stated
    for mode in modes:
        if mode not in _POOLINGS:
            raise _refusal(repository, f"the pooling mode {mode!r}")
    return modes


def _dense(repository: Repository, folder: str) -> nn.Module:
    settings = _settings(repository, folder)
    _expect(repository, settings, _EMBEDDING_TO_EMBEDDING | {"use_residual": False})
    activation = settings.get("activation_function", "torch.nn.Tanh")
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise _refusal(repository, f"the activation {activation}")
    if path := repository.file(folder, "model.safetensors"):
        weights = safetensors.torch.load_file(path)
    elif path := repository.file(folder, "pytorch_model.bin"):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise TensmithError(f"{repository.location} has no weights in {folder}")
    linear = nn.Linear(
        settings["in_features"], settings["out_features"], settings.get("bias", True)
    )
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    return nn.Sequential(linear, getattr(nn, name)())


def _normalize(repository: Repository, folder: str) -> nn.Module:
    _expect(repository, repository.json(folder, "config.json") or {}, _EMBEDDING_TO_EMBEDDING)
    return Normalize()


def _settings(repository: Repository, folder: str) -> dict[str, Any]:
    settings: dict[str, Any] | None = repository.json(folder, "config.json")
    if settings is None:
        raise TensmithError(f"{repository.location} has no config.json in {folder}")
    return settings


def _expect(repository: Repository, settings: dict[str, Any], usual: dict[str, Any]) -> None:
    for key, value in usual.items():
        if settings.get(key) not in (None, value):
            raise _refusal(repository, f"the setting {key}={settings[key]!r}")


def _refusal(repository: Repository, what: str) -> TensmithError:
    return TensmithError(
        f"{repository.location} has {what}, which Tensmith does not reproduce.\n"
        "Load it yourself in a function, and give that as FILE.py:FACTORY."
    )
