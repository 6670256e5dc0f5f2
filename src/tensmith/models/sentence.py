"""Reads a sentence-transformers pipeline (pooling, dense layers) from the model's files.

Each setting in them is reproduced, or known to change no result, or refused by name.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.models.repository import Repository, refusal

# The transformer's settings are in the first of these that there is.
_SETTINGS_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
# sentence-transformers overrides these wherever a file has them.
_HUB_OPTIONS = (
    *("trust_remote_code", "revision", "subfolder"),
    *("token", "cache_dir", "local_files_only"),
)
# Each pooling mode, and the flag that asks for it in older files, which join them in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_EMBEDDING_TO_EMBEDDING = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: np.ndarray
    bias: np.ndarray
    activation: str  # by its name in torch.nn


class Normalize:
    """To a length of 1."""


@dataclass(frozen=True)
class Head:
    """From the transformer's result to one embedding for each text."""

    pooling_modes: tuple[str, ...]
    pools_prompt: bool = True
    layer: int | None = None  # of the hidden states that are pooled; None for the final ones
    after_pooling: tuple[Dense | Normalize, ...] = ()
    width: int | None = None  # that the embedding is cut to

    def __str__(self) -> str:
        later = (type(x).__name__.lower() for x in self.after_pooling)
        return ", ".join([f"{' and '.join(self.pooling_modes)} pooling", *later])


@dataclass(frozen=True)
class Pipeline:
    folder: str  # of the transformer
    head: Head | None  # None for a cross-encoder
    config_overrides: Mapping[str, Any]
    max_length: int | None  # None where the tokenizer has it
    prompt: str  # that goes before every text
    named_prompts: Mapping[str, str]  # that a caller may choose in its place
    lower_case: bool
    activation: str | None  # of a cross-encoder's logits


def bare_head(config: Mapping[str, Any]) -> Head:
    """What sentence-transformers gives a transformer that was saved without a pipeline."""
    is_decoder = str((config.get("architectures") or [""])[0]).endswith("ForCausalLM")
    return Head(("lasttoken" if is_decoder and config.get("is_causal", True) else "mean",))


def read_pipeline(repository: Repository, modules: Sequence[Mapping[str, Any]]) -> Pipeline:
    """Reads the pipeline whose `modules` are the contents of modules.json.

    Whatever cached that file also cached those that go with it, so offline an optional file that
    the cache has never heard of is taken not to exist.
    """
    overall = repository.json("", "config_sentence_transformers.json", must_know=False) or {}
    model_type = overall.get("model_type", "SentenceTransformer")
    is_cross_encoder = model_type == "CrossEncoder"
    kinds = [_kind(module["type"]) for module in modules]
    places = [
        ("Transformer",),
        *([()] if is_cross_encoder else [("Pooling",), ("Dense", "Normalize")]),
    ]
    for index, (kind, module) in enumerate(zip(kinds, modules, strict=True)):
        if kind not in places[min(index, len(places) - 1)]:
            raise refusal(repository, f"the module {module['type']} in place {index + 1}")
    if model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise refusal(repository, f"the model type {model_type}")
    if len(modules) < len(places) - 1:
        raise refusal(repository, "no pooling module")

    (_, folder), *later = zip(kinds, (module["path"] for module in modules), strict=True)
    settings = _transformer_settings(repository, folder, is_cross_encoder)
    layer = _chosen_layer(repository, settings, is_cross_encoder)
    prompts, head = overall.get("prompts") or {}, None
    if not is_cross_encoder:
        head = _head(repository, later, layer, overall.get("truncate_dim"))
    return Pipeline(
        folder,
        head,
        config_overrides=settings["config_kwargs"],
        max_length=_max_length(repository, settings),
        prompt=prompts.get(overall.get("default_prompt_name")) or "",
        named_prompts={name: text or "" for name, text in prompts.items()},
        lower_case=bool(settings.get("do_lower_case")),
        activation=overall.get("activation_fn"),
    )


def cross_encoder_activation(
    repository: Repository, pipeline: Pipeline | None, config: Mapping[str, Any]
) -> str | None:
    """What a CrossEncoder applies to its logits. None for a model that was not saved as one."""
    section = config.get("sentence_transformers")
    legacy = config.get("sbert_ce_default_activation_function")
    if pipeline.head if pipeline else section is None and legacy is None:
        return None
    path = (pipeline and pipeline.activation) or (section or {}).get("activation_fn") or legacy
    if path is None:
        return "Sigmoid" if len(labels_of(config)) == 1 else "Identity"
    return _activation(repository, path)


def labels_of(config: Mapping[str, Any]) -> list[str]:
    named = {int(number): str(x) for number, x in (config.get("id2label") or {}).items()}
    count = len(named) or config.get("num_labels", 2)
    return [named.get(number, f"LABEL_{number}") for number in range(count)]


def _kind(path: str) -> str:
    """A class's name, if it is one of the package's own. They have moved about inside it."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path + "?"


def _transformer_settings(
    repository: Repository, folder: str, is_cross_encoder: bool
) -> dict[str, Any]:
    files = (repository.json(folder, name, must_know=False) for name in _SETTINGS_FILES)
    found = next(filter(None, files), None) or repository.json(folder, _SETTINGS_FILES[0]) or {}
    settings = {_OLD_NAMES.get(key, key): value for key, value in found.items()}
    for key in _OLD_NAMES.values():
        given = settings.get(key) or {}
        settings[key] = {name: x for name, x in given.items() if name not in _HUB_OPTIONS}
    usual = {
        "transformer_task": "sequence-classification" if is_cross_encoder else "feature-extraction",
        "module_output_name": "scores" if is_cross_encoder else "token_embeddings",
    }
    known = (
        *("max_seq_length", "do_lower_case", "modality_config", "processing_kwargs"),
        *("unpad_inputs", "backend", *_OLD_NAMES.values()),
    )
    _expect(repository, settings, usual, known)
    speed_only = ("dtype", "torch_dtype", "attn_implementation", "add_pooling_layer")
    _expect(repository, settings["model_kwargs"], {}, speed_only)
    return settings


def _max_length(repository: Repository, settings: Mapping[str, Any]) -> int | None:
    """The maximum length in tokens, which is the only tokenizer setting that may be changed."""
    tokenizer, calls = settings["processor_kwargs"], settings.get("processing_kwargs") or {}
    text = calls.get("text") or {}
    _expect(repository, tokenizer, {}, ("model_max_length", "use_fast"))
    _expect(repository, calls, {}, ("text", "image", "audio", "video"))
    _expect(repository, text, {}, ("max_length", "padding", "pad_to_multiple_of"))
    stated = (
        text.get("max_length"),
        tokenizer.get("model_max_length"),
        settings.get("max_seq_length"),
    )
    return next(filter(None, stated), None)


def _chosen_layer(
    repository: Repository, settings: Mapping[str, Any], is_cross_encoder: bool
) -> int | None:
    """Which of the transformer's results goes on to the next module."""
    modalities = settings.get("modality_config")
    if modalities is None:
        return None
    if "message" in modalities:
        raise refusal(repository, "a chat template for its texts in modality_config")
    usual = "logits" if is_cross_encoder else "last_hidden_state"
    match modalities.get("text"):
        case {"method": "forward", "method_output_name": name} if name in (usual, [usual]):
            return None
        case {"method": "forward", "method_output_name": ["hidden_states", int(layer)]} if (
            not is_cross_encoder
        ):
            return layer
    raise refusal(repository, f"the setting modality_config={modalities!r}")


def _head(
    repository: Repository, modules: Sequence[tuple[str, str]], layer: int | None, width: int | None
) -> Head:
    """Builds the head from the kind and the folder of each module, starting with the pooling."""
    (_, pooling), *later = modules
    settings = _settings(repository, pooling)
    layers = tuple((_dense if kind == "Dense" else _normalize)(repository, x) for kind, x in later)
    modes = tuple(_pooling_modes(repository, settings))
    return Head(modes, settings.get("include_prompt", True), layer, layers, width)


def _pooling_modes(repository: Repository, settings: Mapping[str, Any]) -> Sequence[str]:
    flags = {flag: mode for mode, flag in POOLING_FLAGS.items()}
    known = ("embedding_dimension", "word_embedding_dimension", "pooling_mode", *flags)
    _expect(repository, settings, {}, (*known, "include_prompt"))
    flagged = [mode for flag, mode in flags.items() if settings.get(flag)]
    stated = settings.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else stated
    for mode in modes:
        if mode not in POOLING_FLAGS:
            raise refusal(repository, f"the pooling mode {mode!r}")
    return modes


def _dense(repository: Repository, folder: str) -> Dense:
    settings = _settings(repository, folder)
    known = ("in_features", "out_features", "bias", "activation_function")
    _expect(repository, settings, _EMBEDDING_TO_EMBEDDING | {"use_residual": False}, known)
    activation = _activation(repository, settings.get("activation_function", "torch.nn.Tanh"))
    weights = _tensors(repository, folder)
    shape = settings["out_features"], settings["in_features"]
    if weights["linear.weight"].shape != shape or settings.get("bias", True) != (len(weights) > 1):
        raise TensmithError(
            f"the weights in {folder} of {repository.location} do not fit its config"
        )
    bias = weights.get("linear.bias", np.zeros(shape[0], np.float32))
    return Dense(weights["linear.weight"], bias, activation)


def _tensors(repository: Repository, folder: str) -> dict[str, np.ndarray]:
    if path := repository.file(folder, "model.safetensors", must_know=False):
        require("safetensors", "text", "a dense layer after the pooling")
        import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
        import safetensors

        file: Any = safetensors.safe_open(path, "np")  # type: ignore[no-untyped-call, unused-ignore]
        return {name: file.get_tensor(name).astype(np.float32) for name in file.offset_keys()}
    if path := repository.file(folder, "pytorch_model.bin"):
        require("torch", "torch", f"reading {path}")
        import torch

        stored = torch.load(path, map_location="cpu", weights_only=True)
        return {name: x.float().numpy() for name, x in stored.items()}
    raise TensmithError(f"{repository.location} has no weights in {folder}")


def _normalize(repository: Repository, folder: str) -> Normalize:
    settings = repository.json(folder, "config.json", must_know=False) or {}
    _expect(repository, settings, _EMBEDDING_TO_EMBEDDING, known=settings)  # It ignores the rest.
    return Normalize()


def _activation(repository: Repository, path: str) -> str:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise refusal(repository, f"the activation {path}")
    return name


def _settings(repository: Repository, folder: str) -> dict[str, Any]:
    settings: dict[str, Any] | None = repository.json(folder, "config.json")
    if settings is None:
        raise TensmithError(f"{repository.location} has no config.json in {folder}")
    return settings


def _expect(
    repository: Repository,
    settings: Mapping[str, Any],
    usual: Mapping[str, Any],
    known: Collection[str],
) -> None:
    """Refuses any setting that has not its `usual` value, unless its key is `known`."""
    for key, value in settings.items():
        is_checked = key in usual or key not in known
        if is_checked and value not in (None, {}, usual.get(key)):
            raise refusal(repository, f"the setting {key}={value!r}")
