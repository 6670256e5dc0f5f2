"""Loads a transformers model's network and tokenizer. None of its own code is ever run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.frontends.torch.internals import tree_leaves
from tensmith.models.blame import blaming
from tensmith.models.kinds import architecture_of
from tensmith.models.repository import Repository, refusal

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model")


def load_config(repository: Repository, folder: str, overrides: Mapping[str, Any]) -> Any:
    location = repository.location
    # Without peft, transformers would load the weights that the adapter is meant to change.
    if repository.file(folder, "adapter_config.json", must_know=False):
        has_base = repository.file(folder, "config.json", must_know=False)
        if not (has_base and transformers.utils.import_utils.is_peft_available()):
            raise refusal(repository, "a peft adapter")
    settings = repository.json(folder, "config.json")
    if settings is None:
        raise TensmithError(f"{location} is not a transformers model: it has no config.json")
    model_type, architectures = settings.get("model_type"), settings.get("architectures")
    if architecture_of(settings).startswith("TimmWrapper"):
        require("timm", "timm", "a timm model")
        model_type = "timm_wrapper"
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
    config = transformers.AutoConfig.from_pretrained(location, **repository.options(folder))
    if not overrides:
        return config
    # Any other keyword would be an option of the loader, which a model's files must not set.
    for key in overrides:
        if key.startswith("_") or not hasattr(config, key):
            raise refusal(repository, f"the setting {key!r} in config_kwargs")
    options = {**overrides, **repository.options(folder)}
    return transformers.AutoConfig.from_pretrained(location, **options)


def network_class(config: Any, with_head: bool) -> Any:
    if with_head and (name := architecture_of(config.to_dict())):
        return getattr(transformers, name)
    encoders: Any = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    only_encoder = not with_head and type(config) in encoders
    return (encoders if only_encoder else transformers.MODEL_MAPPING)[type(config)]


def load_network(
    repository: Repository, folder: str, config: Any, loader: Any
) -> tuple[Any, list[str]]:
    """The network, and the names of the weights that its files lack and that are random."""
    try:
        network, report = loader.from_pretrained(
            repository.location,
            config=config,
            dtype=torch.float32,
            # Left to the config, this could name a kernel to download.
            attn_implementation="sdpa" if loader._supports_sdpa else "eager",
            output_loading_info=True,
            **repository.options(folder),
        )
    except Exception:
        repository.refuse_lfs_pointers(folder, *_WEIGHT_FILES)
        raise
    return network.eval(), sorted(report["missing_keys"])


def check_unused(
    location: str, network: nn.Module, missing: Sequence[str], run: Callable[[], object]
) -> None:
    """Refuses a model whose result depends on a missing weight, as it changes when that is NaN.

    The others, such as a masking embedding that only training reads, are left as NaN.
    """

    def results() -> list[Tensor]:
        return [leaf for leaf in tree_leaves(run()) if isinstance(leaf, Tensor)]

    weights = network.state_dict()
    with torch.no_grad():
        before = results() if missing else []
        for name in missing:
            weight = weights[name]
            weight.fill_(torch.nan) if weight.is_floating_point() else weight.add_(1)
            if not all(map(torch.equal, before, results())):
                raise TensmithError(
                    f"{location} lacks {len(missing)} of a {type(network).__name__}'s weights, "
                    f"such as {name}"
                )


def load_tokenizer(repository: Repository, folder: str) -> Any:
    """The tokenizer, or None if the model has none."""
    loader: Any = transformers.AutoTokenizer
    repository.refuse_lfs_pointers(folder, "tokenizer.json", "vocab.txt")
    with blaming(f"cannot load the tokenizer of {repository.location}"):
        try:
            tokenizer = loader.from_pretrained(repository.location, **repository.options(folder))
        except Exception:
            repository.refuse_lfs_pointers(folder, *_TOKENIZER_FILES)
            raise
    # Where its files are missing, transformers makes up one that knows no word.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def serialised(tokenizer: Any) -> str:
    """As the contents of a tokenizer.json."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TensmithError(f"a {type(tokenizer).__name__} cannot be saved as a tokenizer.json")
    return str(tokenizer.backend_tokenizer.to_str())


def load_image_processor(repository: Repository) -> Any:
    """The one on Pillow, which gives the same pixels whatever else is installed."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    loader: Any = AutoImageProcessor
    with blaming(f"cannot load the image processor of {repository.location}"):
        return loader.from_pretrained(repository.location, backend="pil", **repository.options(""))


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' report on unused and missing weights, which we judge ourselves."""
    logging: Any = transformers.logging
    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()
