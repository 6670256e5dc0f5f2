"""Models from `hf:ORG/NAME` and from transformers folders. None of their own code is ever run."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from tensmith.cli.models.blame import blaming
from tensmith.cli.models.inputs import Values, split_by_name
from tensmith.cli.models.repository import Repository
from tensmith.cli.models.sentence import SentenceEncoder, read_pipeline
from tensmith.cli.models.subject import Inputs, Subject
from tensmith.cli.shapes import InputShape
from tensmith.errors import TensmithError

_SHAPE_HINTS = {"input_ids": "1x128", "pixel_values": "1x3x224x224"}


def from_transformers(location: str, shapes: Sequence[InputShape]) -> Subject:
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    repository = Repository(location)
    with blaming(f"cannot load {location}"):
        pipeline = read_pipeline(repository)
        folder = pipeline.folder if pipeline else ""
        network = _load(repository, folder, with_head=pipeline is None)
        model = SentenceEncoder(network, pipeline).eval() if pipeline else network
        parameters = list(inspect.signature(model.forward).parameters)
        has_images = network.main_input_name == "pixel_values"
        image_settings = (has_images and repository.json("", "preprocessor_config.json")) or {}
        wanted = _complete(shapes, network, parameters, image_settings)

    config = network.config
    values = Values(network, getattr(config.get_text_config(), "vocab_size", None))
    kwargs: dict[str, Any] = {
        name: values.make(wanted[name]) for name in parameters if name in wanted
    }
    used = [wanted[name] for name in kwargs]
    if "use_cache" in parameters:
        kwargs["use_cache"] = False
    remarks = list(pipeline.remarks if pipeline else ())
    if getattr(config, "type_vocab_size", 0) > 1 and not (pipeline or "token_type_ids" in wanted):
        remarks.append(
            "Every token is taken to be of the first segment. "
            "For pairs of texts, give an --input-shape for token_type_ids too."
        )
    return Subject(
        model,
        Inputs((), kwargs),
        remarks=tuple(remarks),
        shapes=used,
        load_tokenizer=partial(_load_tokenizer, location, folder)
        if "input_ids" in kwargs
        else None,
        image_settings=image_settings,
    )


def _load_tokenizer(location: str, folder: str) -> Any:
    with blaming(f"cannot load the tokenizer of {location}"):
        loader: Any = transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(location, subfolder=folder, trust_remote_code=False)
    # Where its files are missing, transformers makes up one that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise TensmithError(f"{location} has no tokenizer: calibrate on arrays of tokens instead")
    return tokenizer


def _load(repository: Repository, folder: str, with_head: bool) -> Any:
    location = repository.location
    settings = repository.json(folder, "config.json")
    if settings is None:
        raise TensmithError(f"{location} is not a transformers model: it has no config.json")
    model_type, architectures = settings.get("model_type"), settings.get("architectures")
    architecture = getattr(transformers, architectures[0], None) if architectures else None
    is_known = isinstance(architecture, type) and issubclass(
        architecture, transformers.PreTrainedModel
    )
    if model_type not in transformers.CONFIG_MAPPING or (architectures and not is_known):
        raise TensmithError(
            f"{location} is a {architectures[0] if architectures else model_type}, which "
            f"transformers {transformers.__version__} does not have, and a model's own code is "
            "never run.\nLoad it yourself in a function, and give that as FILE.py:FACTORY."
        )

    options: dict[str, Any] = {"subfolder": folder, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(location, **options)
    loader: Any = architecture
    if loader is None or not with_head:
        encoders: Any = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        only_encoder = not with_head and type(config) in encoders
        loader = (encoders if only_encoder else transformers.MODEL_MAPPING)[type(config)]
    model, report = loader.from_pretrained(
        location,
        config=config,
        dtype=torch.float32,
        # Left to the config, this could name a kernel to download.
        attn_implementation="sdpa" if loader._supports_sdpa else "eager",
        output_loading_info=True,
        **options,
    )
    # transformers fills these with random numbers. A sentence encoder makes no use of the pooler.
    missing = sorted(
        key for key in report["missing_keys"] if with_head or not key.startswith("pooler.")
    )
    if missing:
        raise TensmithError(
            f"{location} lacks {len(missing)} of a {loader.__name__}'s weights, "
            f"such as {missing[0]}"
        )
    return model.eval()


def _complete(
    shapes: Sequence[InputShape],
    network: Any,
    parameters: Sequence[str],
    preprocessor: dict[str, Any],
) -> dict[str, InputShape]:
    """The shape of each input by name: those given, and those that follow from the model."""
    main: str = network.main_input_name
    unnamed, wanted = split_by_name(shapes)
    if unknown := [name for name in wanted if name not in parameters]:
        raise TensmithError(f"the model has no input {unknown[0]!r}; its main one is {main}")
    order = [main, *(["attention_mask"] if main == "input_ids" else [])]
    free = [name for name in order if name in parameters and name not in wanted]
    if len(unnamed) > len(free):
        raise TensmithError(f"name the inputs besides {main}, as in --input-shape NAME=SHAPE")
    wanted |= {name: replace(shape, name=name) for name, shape in zip(free, unnamed, strict=False)}

    if main == "pixel_values" and main not in wanted:
        size = _image_size(network.config, preprocessor)
        if size:
            wanted[main] = InputShape(main, (1, getattr(network.config, "num_channels", 3), *size))
    needed = [main]
    if network.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        needed.append("decoder_input_ids")
    if missing := [name for name in needed if name not in wanted]:
        hints = {"decoder_input_ids": "1x16"} | _SHAPE_HINTS
        flags = (f"--input-shape {name}={hints.get(name, 'SHAPE')}" for name in missing)
        raise TensmithError(f"the model does not carry its shapes: add {' '.join(flags)}")
    if "input_ids" in wanted and "attention_mask" in parameters:
        wanted.setdefault(
            "attention_mask", replace(wanted["input_ids"], name="attention_mask", dtype=None)
        )
    return wanted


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
