"""Compiles Whisper or a CTC model, and describes how its tokens become a transcript."""

from dataclasses import asdict, replace
from typing import Any

import torch
import transformers
from torch.export import Dim

from tensmith import api, pipeline
from tensmith.core import hooks
from tensmith.errors import TensmithError
from tensmith.graph.program import Program
from tensmith.models import checkpoint
from tensmith.models.blame import blaming
from tensmith.models.kinds import architecture_of
from tensmith.models.language.encoder_decoder import program_for
from tensmith.models.repository import Repository
from tensmith.models.speech import Ctc, Whisper
from tensmith.options import read_options
from tensmith.runtime.artifact import Artifact
from tensmith.tasks.building import Order
from tensmith.tasks.compiling.language import decoder_options
from tensmith.tasks.descriptions import TranscriberDescription
from tensmith.tasks.speech.ctc import CHUNK_SECONDS, CtcSettings
from tensmith.tasks.speech.whisper import WhisperSettings


def compile_transcriber(repository: Repository, order: Order) -> Artifact:
    with blaming(f"cannot load {repository.location}"), checkpoint.quietly():
        config = checkpoint.load_config(repository, "", {})
        name, is_whisper = architecture_of(config.to_dict()), config.model_type == "whisper"
        if not name.endswith("ForConditionalGeneration" if is_whisper else "ForCTC"):
            raise TensmithError(
                f"{repository.location} is a {name}, and not Whisper or a CTC model"
            )
        loader = checkpoint.network_class(config, with_head=True)
        network, missing = checkpoint.load_network(repository, "", config, loader)
        reader: Any = transformers.AutoFeatureExtractor
        extractor = reader.from_pretrained(repository.location, **repository.options(""))
        if (tokenizer := checkpoint.load_tokenizer(repository, "")) is None:
            raise TensmithError(f"{repository.location} has no tokenizer")
    about = TranscriberDescription(
        precision=order.precision or "fp32", rate=extractor.sampling_rate
    )
    if is_whisper:
        if missing:
            raise TensmithError(f"{repository.location} lacks weights, such as {missing[0]}")
        settings = asdict(_whisper_settings(network, extractor, tokenizer))
        about = replace(about, whisper=settings, tokenizer=checkpoint.serialised(tokenizer))
        artifact = _compile_whisper(network, extractor, about.precision, order.target)
    elif network.main_input_name == "input_values":
        about = replace(about, ctc=asdict(_ctc_settings(network.config, tokenizer)))
        noise = torch.randn(1, about.rate, generator=torch.Generator().manual_seed(0))
        checkpoint.check_unused(repository.location, network, missing, lambda: network(noise))
        artifact = _compile_ctc(Ctc(network, extractor.do_normalize).eval(), about, order.target)
    else:
        raise TensmithError(f"{repository.location} is a {name}, which does not take raw samples")
    return replace(artifact, attachments=about.attachments())


def _compile_whisper(network: Any, extractor: Any, precision: str, target: str) -> Artifact:
    """The encoder's products are bound by arithmetic, and the decoder's by memory."""
    in_groups = decoder_options(precision, target)
    by_token = read_options(precision="int8" if precision == "int4" else precision, target=target)
    in_groups.target.check_tools()
    model = Whisper(network, extractor)
    noise = torch.randn(extractor.n_samples, generator=torch.Generator().manual_seed(0)) / 10
    with hooks.around_build():
        program = program_for(model, noise, None, network.config.max_target_positions, in_groups)
        encode, step = (
            pipeline.compile(Program({name: program.entries[name]}, program.weights), options)
            for name, options in (("encode", by_token), ("step", in_groups))
        )
    return encode.joined(step).artifact()


def _whisper_settings(network: Any, extractor: Any, tokenizer: Any) -> WhisperSettings:
    """By the tokens' own names, which an old generation_config does not repeat."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    ids, config = tokenizer.get_vocab(), network.generation_config
    is_multilingual = getattr(config, "is_multilingual", network.config.vocab_size >= 51865)
    codes = [x for x in LANGUAGES if f"<|{x}|>" in ids and is_multilingual]
    return WhisperSettings(
        window=extractor.n_samples,
        step=extractor.n_samples // network.config.max_source_positions,
        context=network.config.max_target_positions,
        start=ids["<|startoftranscript|>"],
        end=ids["<|endoftext|>"],
        previous=ids["<|startofprev|>"],
        no_speech=ids["<|notimestamps|>"] - 1,
        first_time=ids["<|notimestamps|>"] + 1,
        languages={x: ids[f"<|{x}|>"] for x in codes},
        language_names={LANGUAGES[x]: x for x in codes},
        tasks={x: ids[f"<|{x}|>"] for x in ("transcribe", "translate") if codes},
        suppressed=config.suppress_tokens or (),
        suppressed_first=config.begin_suppress_tokens or (),
    )


def _ctc_settings(config: Any, tokenizer: Any) -> CtcSettings:
    def spelled(symbol: str | None) -> str:
        if symbol == getattr(tokenizer, "word_delimiter_token", None):
            return " "
        is_silent = symbol in (None, tokenizer.pad_token, tokenizer.bos_token, tokenizer.eos_token)
        return "" if is_silent else str(symbol).lower() if tokenizer.do_lower_case else str(symbol)

    if type(tokenizer).__name__ != "Wav2Vec2CTCTokenizer":
        raise TensmithError(f"a CTC model with a {type(tokenizer).__name__} is not supported")
    symbols = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    shrinking = (
        config.adapter_stride**config.num_adapter_layers
        if getattr(config, "add_adapter", False)
        else 1
    )
    return CtcSettings(list(map(spelled, symbols)), config.inputs_to_logits_ratio * shrinking)


def _compile_ctc(model: Ctc, about: TranscriberDescription, target: str) -> Artifact:
    step = CtcSettings(**about.ctc or {}).step
    length = Dim("samples", min=CtcSettings.LEAST_FRAMES * step, max=CHUNK_SECONDS * about.rate)
    compiled: Any = api.compile(
        model,
        (torch.zeros(10 * about.rate),),
        dynamic_shapes=[{0: length}],
        precision=about.precision,
        target=target,
        freeze=True,
    )
    artifact: Artifact = compiled._artifact()
    return artifact
