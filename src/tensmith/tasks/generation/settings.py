"""The options of generating: the caller's, over those of the model's generation_config."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tensmith.errors import TensmithError

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# Options of transformers that would change the tokens, with the value at which each does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "force_words_ids"), None),
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
}


def _number(default: float | None, kind: type, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (kind, low, high)})


def _count(default: int | None, low: int = 0, high: float = math.inf) -> Any:
    return _number(default, numbers.Integral, low, high)


@dataclass(frozen=True)
class Settings:
    """With transformers' names and defaults, except that a reply has no limit of its own."""

    max_new_tokens: int | None = _count(None)
    min_new_tokens: int = _count(0)
    max_length: int | None = _count(None, 1)
    min_length: int = _count(0)
    do_sample: bool = False
    temperature: float = _number(1.0, numbers.Real, 0, 1e30)
    top_k: int = _count(50)
    top_p: float = _number(1.0, numbers.Real, 0, 1)
    min_p: float = _number(0.0, numbers.Real, 0, 1)
    repetition_penalty: float = _number(1.0, numbers.Real, 1e-30, 1e30)
    presence_penalty: float = _number(0.0, numbers.Real, -100, 100)  # These four are OpenAI's.
    frequency_penalty: float = _number(0.0, numbers.Real, -100, 100)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = _count(0)
    no_repeat_ngram_size: int = _count(0)
    seed: int | None = _count(None, 0, 2**64 - 1)
    prompt_lookup_num_tokens: int = _count(0)
    max_matching_ngram_size: int = _count(2, 1)
    decoder_start_token_id: int | None = _count(None)
    forced_bos_token_id: int | None = _count(None)
    forced_eos_token_id: Sequence[int] = ()
    eos_token_id: Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    stop_strings: Sequence[str] = ()
    json_schema: Any = None
    regex: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def for_sampling(self, vocabulary: int) -> tuple[float, float, float, float, int]:
        """A row of the `settings` of `graph/sampling.py`."""
        if not self.do_sample or self.temperature < 1e-30:
            return self.repetition_penalty, 1, 1, 0, 1
        top_k = min(self.top_k or vocabulary, vocabulary)
        return self.repetition_penalty, self.temperature, self.top_p, self.min_p, top_k


def read_settings(given: Mapping[str, Any], config: Mapping[str, Any], vocabulary: int) -> Settings:
    """An option that is None is switched off, whatever the config says."""
    known = {x.name: x for x in fields(Settings)}
    if unknown := sorted(given.keys() - known.keys() - _UNSUPPORTED.keys()):
        raise TensmithError(f"{unknown[0]} is not an option. These are: {', '.join(known)}")
    implied: dict[str, Any] = (
        {"do_sample": True} if any(given.get(x) is not None for x in _SAMPLING) else {}
    )
    implied |= {"top_k": 0} if given.get("top_k", 0) is None else {}
    chosen = {k: v for k, v in {**config, **given}.items() if v is not None}
    chosen |= {k: v for k, v in implied.items() if given.get(k) is None}
    for name, idle in _UNSUPPORTED.items():
        if chosen.get(name, idle) != idle:
            origin = "" if name in given else ", which the model's generation_config has,"
            raise TensmithError(
                f"{name}={chosen[name]}{origin} is not supported: pass {name}={idle}"
            )
    values = {name: chosen[name] for name in known if chosen.get(name) is not None}
    for name, value in values.items():
        if limits := known[name].metadata.get("range"):
            _check_number(name, value, *limits)
        if name == "bad_words_ids":
            values[name] = [_tokens(name, x, vocabulary) for x in _listed(value) if x]
        elif name == "logit_bias":
            if not isinstance(value, Mapping):
                raise TensmithError("logit_bias must be a dict from token ids to numbers")
            _tokens("a key of logit_bias", list(value), vocabulary)
            for bias in value.values():
                _check_number("a value of logit_bias", bias, numbers.Real, -1000, 1000)
        elif name.endswith(("_token_id", "suppress_tokens")):
            tokens = _tokens(name, value, vocabulary)
            values[name] = value if limits else tokens
    stops = values["stop_strings"] = _listed(values.get("stop_strings", ()))
    if not all(isinstance(x, str) and x for x in stops):
        raise TensmithError(f"stop_strings must be strings that are not empty, got {stops!r}")
    if "json_schema" in values and "regex" in values:
        raise TensmithError("give either json_schema or regex")
    return Settings(**values)


def _check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "an integer" if kind is numbers.Integral else "a number"
        limits = f"from {low:g} " + ("up" if high >= 1e30 else f"to {high}")
        raise TensmithError(f"{name} must be {noun} {limits}, got {value!r}")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _tokens(name: str, value: Any, vocabulary: int) -> list[int]:
    for token in _listed(value):
        _check_number(name, token, numbers.Integral, 0, vocabulary - 1)
    return list(map(int, _listed(value)))
