"""Loads a language model in float32: from a repository, a PEFT adapter's or a GGUF file."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from tensmith.core.extras import require
from tensmith.errors import TensmithError
from tensmith.models.blame import blaming
from tensmith.models.checkpoint import load_config, load_tokenizer, quietly
from tensmith.models.repository import Repository


@dataclass(frozen=True)
class LanguageModel:
    network: Any
    tokenizer: Any = None
    is_quantised: bool = False  # as it was stored
    further_ends: list[int] = field(default_factory=list)  # tokens that end a reply


def from_repository(repository: Repository, adapter: Repository | None = None) -> LanguageModel:
    with blaming(f"cannot load {repository.location}"):
        config = load_config(repository, "", {})
        if getattr(config, "quantization_config", None):
            raise TensmithError(f"{repository.location} is quantised: give the float model")
        repository.refuse_lfs_pointers("", "model*.safetensors")
        network = _network(repository.location, config, repository.options(""))
    if adapter is None:
        return LanguageModel(network, load_tokenizer(repository, ""))
    require("peft", "peft", "merging an adapter")
    import peft

    with blaming(f"cannot merge the adapter {adapter.location}"):
        adapted = peft.PeftModel.from_pretrained(
            network, adapter.location, revision=adapter.revision
        )
        network = adapted.merge_and_unload(safe_merge=True)
    owner = adapter if adapter.file("", "tokenizer_config.json") else repository
    return LanguageModel(network, load_tokenizer(owner, ""))


def from_gguf(path: Path) -> LanguageModel:
    require("gguf", "gguf", "reading a GGUF file")
    import gguf

    options = {"gguf_file": path.name}
    # Alone in a folder, or transformers would mix in the settings of any model beside it.
    with blaming(f"cannot load {path}"), tempfile.TemporaryDirectory() as folder:
        Path(folder, path.name).symlink_to(path)
        reader = gguf.GGUFReader(path)
        config = transformers.AutoConfig.from_pretrained(folder, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        network = _network(folder, config, options)
    kinds = {tensor.tensor_type.name for tensor in reader.tensors}
    ends = (reader.get_field(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom"))
    is_quantised = not kinds <= {"F32", "F16", "BF16"}
    return LanguageModel(network, tokenizer, is_quantised, [x.contents() for x in ends if x])


def _network(location: str | Path, config: Any, options: dict[str, Any]) -> Any:
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    with quietly():
        network, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            location,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",  # The config could name a kernel to download.
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise TensmithError(
            f"{location} lacks {len(missing)} of a {type(network).__name__}'s weights, "
            f"such as {missing[0]}: it may not be a model that generates text"
        )
    return network
