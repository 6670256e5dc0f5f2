"""Models from `hf:ORG/NAME` and from transformers folders, with the inputs that they take."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

import transformers
from torch import Tensor, nn

from tensmith.errors import TensmithError
from tensmith.models import checkpoint, texts
from tensmith.models.blame import blaming
from tensmith.models.inputs import Values, split_by_name
from tensmith.models.repository import NotCached, Repository, refusal
from tensmith.models.sentence import (
    Pipeline,
    cross_encoder_activation,
    read_pipeline,
)
from tensmith.models.sentence_encoder import SentenceEncoder
from tensmith.models.shapes import InputShape, join_sizes
from tensmith.models.sources import ModelSource
from tensmith.models.subject import Files, Inputs, Subject, Text
from tensmith.runtime.manifest import SizeRange

_SEGMENTS = "token_type_ids"
_MAX_TEXTS = 1024  # in a batch, where no shape is given
_USUAL_LENGTH = 512  # for a model that has neither a table of positions nor a limit
_SHAPE_HINTS = {
    "input_ids": "1x2x128",  # Only a model that chooses among texts is asked for this.
    "decoder_input_ids": "1x16",
    "pixel_values": "1x3x224x224",
    "input_values": "1x16000",
}


def from_transformers(
    source: ModelSource, shapes: Sequence[InputShape], allows_optional: bool = True
) -> Subject:
    """Loads the model. Optional inputs are left out unless `allows_optional`, as `.tsm` does."""
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with blaming(f"cannot load {source.location}"):
        loaded = _Loaded(Repository(source.location, source.revision))
        wanted = _complete(shapes, loaded)
        defaults = loaded.add_segments(wanted, allows_optional)
        names = [name for name in loaded.parameters if name in wanted]
        model = loaded.model_for(wanted, source.prompt)
        fixed = {"use_cache": False} if "use_cache" in loaded.parameters else {}
        narrow_forward(model, names, fixed, loaded.activation)

    network, config = loaded.network, loaded.network.config
    values = Values(network, getattr(config.get_text_config(), "vocab_size", None))
    kwargs = {name: values.make(wanted[name]) for name in names}
    with blaming("the model fails in eager PyTorch"):
        checkpoint.check_unused(source.location, network, loaded.missing, lambda: model(**kwargs))
    start = getattr(config, "decoder_start_token_id", None)
    return Subject(
        model,
        Inputs((), kwargs),
        remarks=tuple(loaded.remarks),
        shapes=[wanted[name] for name in names],
        defaults=defaults,
        text=Text(loaded.tokenizer, loaded.takes_pairs, start) if "input_ids" in names else None,
        load_image_settings=functools.partial(_image_settings, loaded.repository, must_know=True),
        files=Files(loaded.repository, loaded.pipeline, network),
    )


class _Loaded:
    """A network, and what its files say about its use."""

    def __init__(self, repository: Repository) -> None:
        self.repository, self.remarks = repository, list[str]()
        if repository.snapshot:
            self.remarks.append(f"This is hf:{repository.location}@{repository.revision}.")
        elif Path(repository.location).name.startswith("checkpoint-"):
            self.remarks.append(f"This is {repository.location}.")
        self.pipeline = pipeline = _pipeline(repository, self.remarks)
        folder, self.head = (pipeline.folder, pipeline.head) if pipeline else ("", None)
        overrides = pipeline.config_overrides if pipeline else {}
        config = checkpoint.load_config(repository, folder, overrides)
        loader = checkpoint.network_class(config, with_head=self.head is None)
        self.activation, self.is_cross_encoder = None, False
        if loader.__name__.endswith("SequenceClassification"):
            activation = cross_encoder_activation(repository, pipeline, config.to_dict())
            self.is_cross_encoder = activation is not None
            self.activation = (
                getattr(nn, activation)() if activation and activation != "Identity" else None
            )
        elif pipeline and not self.head:
            raise refusal(repository, f"a {loader.__name__} for its cross-encoder")

        self.network, self.missing = checkpoint.load_network(repository, folder, config, loader)
        self.tokenizer = functools.cache(lambda: checkpoint.load_tokenizer(repository, folder))
        self.parameters = list(inspect.signature(self.network.forward).parameters)
        if self.head:
            segments = [_SEGMENTS] if _SEGMENTS in self.parameters else []
            self.parameters = ["input_ids", "attention_mask", *segments]
        self.takes_pairs = self.is_cross_encoder or texts.is_for_pairs(self.network)
        self.limit = None  # on the number of tokens
        if self.network.main_input_name == "input_ids":
            truncates = bool(self.head or self.is_cross_encoder)
            self.limit = texts.length_limit(repository, self.network, pipeline, truncates)

    def add_segments(self, wanted: dict[str, InputShape], allows_optional: bool) -> dict[str, int]:
        """Adds `token_type_ids` where it has a use, and gives its default if it is optional."""
        if "input_ids" not in wanted or _SEGMENTS in wanted or _SEGMENTS not in self.parameters:
            return {}
        shape = replace(wanted["input_ids"], name=_SEGMENTS, dtype=None)
        kinds = getattr(self.network.config, "type_vocab_size", None)
        if self.takes_pairs and (self._tokenizer_has_segments() if kinds is None else kinds > 1):
            wanted[_SEGMENTS] = shape
            self.remarks.append(f"The model is for pairs of texts, and needs their {_SEGMENTS}.")
        elif allows_optional and kinds is not None:  # To GPT-2, which has none, zeros are tokens.
            wanted[_SEGMENTS] = shape
            return {_SEGMENTS: 0}
        elif (kinds or 0) > 1 and not self.head:
            self.remarks.append(f"It takes single texts. For pairs, give a shape for {_SEGMENTS}.")
        return {}

    def model_for(self, wanted: Mapping[str, InputShape], prompt: str | None) -> nn.Module:
        """The network, with all that sentence-transformers would do to its tokens."""
        repository, pipeline, limit = self.repository, self.pipeline, self.limit
        if prompt is None:
            prompt = pipeline.prompt if pipeline else ""
        is_too_long = limit is not None and texts.longest(wanted["input_ids"]) > limit
        if pipeline and pipeline.lower_case:
            texts.check_lower_case(repository, self.tokenizer())
        if limit and texts.longest(wanted["input_ids"]) == limit:
            self.remarks.append(f"Tokenise with truncation=True, max_length={limit}.")
        if self.head is None:
            if prompt:
                raise texts.no_prompt(prompt, "only a sentence encoder adds one")
            if self.is_cross_encoder and is_too_long:
                raise texts.too_long(repository.location, limit)
            if self.activation:
                name = type(self.activation).__name__
                self.remarks.append(f"The result is the score: the {name} of the logits.")
            network: nn.Module = self.network
            return network
        if not self.head.pools_prompt:  # One that the caller adds cannot be told from the text.
            raise TensmithError(
                f"{repository.location} has the setting include_prompt=False, which needs its "
                "texts, and not their tokens: use tensmith.tasks.Embedder, or `tensmith embed`"
            )
        self.remarks.append(f"The result is the sentence embedding ({self.head}).")
        preprocess: nn.Module = nn.Identity()
        if prompt or is_too_long:
            named = list(filter(None, pipeline.named_prompts.values())) if pipeline else []
            preprocess = texts.preprocessor(
                repository.location, self.tokenizer(), prompt, named, limit
            )
        if prompt:
            self.remarks.append(f"The model puts {prompt!r} before each text that has no prompt.")
        if is_too_long:
            self.remarks.append(f"The model cuts each text to {limit} tokens, its max_seq_length.")
        return SentenceEncoder(self.network, self.head, preprocess).eval()

    def _tokenizer_has_segments(self) -> bool:
        """Whether it gives `token_type_ids`. XLNet's does, GPT-2's not, and no config says."""
        return _SEGMENTS in getattr(self.tokenizer(), "model_input_names", ())


def _pipeline(repository: Repository, remarks: list[str]) -> Pipeline | None:
    """The sentence-transformers pipeline, or None for a bare transformer."""
    try:
        modules = repository.json("", "modules.json")
    except NotCached as error:  # transformers never asks for this file.
        config = checkpoint.load_config(repository, "", {})
        loader = checkpoint.network_class(config, with_head=True)
        is_bare = loader.__name__.endswith("Model") and not loader.can_generate()
        is_encoder = is_bare and loader.main_input_name == "input_ids"
        if is_encoder or repository.location.startswith("sentence-transformers/"):
            raise TensmithError(
                f"{error}.\nThat file says whether this is a sentence encoder. "
                f"For the transformer alone, compile the folder {repository.snapshot}"
            ) from None
        remarks.append(f"Offline, this is the cached {loader.__name__}, with nothing around it.")
        return None
    return None if modules is None else read_pipeline(repository, modules)


def narrow_forward(
    model: nn.Module, names: Sequence[str], fixed: Mapping[str, Any], activation: nn.Module | None
) -> None:
    """Restricts `forward` to the parameters `names`, so that positions count only those.

    A module around it would change the paths of its modules, which `--keep-float` matches.
    """
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *names)])

    def forward(self: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Any:
        inputs = dict(zip(names, args, strict=False), **kwargs)
        result = type(self).forward(self, **inputs, **fixed)
        return activation(result[0]) if activation else result

    vars(forward)["__signature__"] = signature
    model.forward = MethodType(forward, model)


def _complete(shapes: Sequence[InputShape], loaded: _Loaded) -> dict[str, InputShape]:
    """The shape of each input by name: those given, and those that follow from the model."""
    network, parameters = loaded.network, loaded.parameters
    main: str = network.main_input_name
    needed = [main]
    if network.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        needed.append("decoder_input_ids")
    if not shapes and main == "input_ids" and "MultipleChoice" not in type(network).__name__:
        shapes = _text_shapes(needed, loaded.limit or _USUAL_LENGTH)

    unnamed, wanted = split_by_name(shapes)
    if unknown := [name for name in wanted if name not in parameters]:
        raise TensmithError(f"the model has no input {unknown[0]!r}; its main one is {main}")
    order = [main, *(["attention_mask"] if main == "input_ids" else [])]
    free = [name for name in order if name in parameters and name not in wanted]
    if len(unnamed) > len(free):
        raise TensmithError(f"name the inputs besides {main}, as in --input-shape NAME=SHAPE")
    wanted |= {name: replace(shape, name=name) for name, shape in zip(free, unnamed, strict=False)}

    if main == "pixel_values" and main not in wanted:
        size = _image_size(network.config, _image_settings(loaded.repository, must_know=False))
        if size:
            wanted[main] = InputShape(main, (1, getattr(network.config, "num_channels", 3), *size))
    if missing := [name for name in needed if name not in wanted]:
        flags = (f"--input-shape {name}={_SHAPE_HINTS.get(name, 'SHAPE')}" for name in missing)
        raise TensmithError(f"the model does not carry its shapes: add {' '.join(flags)}")
    if "input_ids" in wanted and "attention_mask" in parameters:
        wanted.setdefault(
            "attention_mask", replace(wanted["input_ids"], name="attention_mask", dtype=None)
        )
    return wanted


def _text_shapes(names: Sequence[str], limit: int) -> list[InputShape]:
    """Any number of texts, of any length that the model takes."""
    batch = SizeRange("batch", 1, _MAX_TEXTS)
    shapes = []
    for name in names:
        length = SizeRange(name.replace("input_ids", "length"), 1, limit)
        shapes.append(InputShape(name, (1, 1), dynamic=((0, batch), (1, length))))
    return join_sizes(shapes)


def _image_settings(repository: Repository, must_know: bool) -> dict[str, Any]:
    """The image preprocessing settings. transformers 5 saves them in the processor's file."""
    if timm := (repository.json("", "config.json", must_know=False) or {}).get("pretrained_cfg"):
        return {
            "size": timm["input_size"][1:],
            "image_mean": timm["mean"],
            "image_std": timm["std"],
        }
    processor = repository.json("", "processor_config.json", must_know=False) or {}
    settings = processor.get("image_processor")
    return settings or repository.json("", "preprocessor_config.json", must_know) or {}


def _image_size(config: object, preprocessor: dict[str, Any]) -> tuple[int, int] | None:
    """The height and width that the model's preprocessing gives, if they are always the same."""
    crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    match crop or preprocessor.get("size") or getattr(config, "image_size", None):
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case int(side):
            return side, side
        case {"shortest_edge": int(side)} if "crop_pct" in preprocessor:
            return side, side
    return None
