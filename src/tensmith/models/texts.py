"""The token limit, prompt and pair inputs of a transformers text model."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from tensmith.errors import TensmithError
from tensmith.models.repository import Repository, refusal
from tensmith.models.sentence import Pipeline
from tensmith.models.shapes import InputShape
from tensmith.models.tokens import PromptAndTruncate, prompt_tokens, special_tokens_of, tokens_of

_NO_LIMIT = 1 << 30  # Tokenizers write a huge number for that.
_PAIR_HEADS = ("QuestionAnswering", "MultipleChoice", "NextSentencePrediction")
_PAIR_TASKS = ("mnli", "mrpc", "qnli", "qqp", "rte", "snli", "stsb", "wnli")
_PAIR_LABELS = ("entail", "contradict", "equivalent", "duplicate", "paraphrase")


def is_for_pairs(network: Any) -> bool:
    """Whether the head, task or labels imply text pairs. A single score implies a reranker."""
    config, name = network.config, type(network).__name__
    if any(head in name for head in _PAIR_HEADS):
        return True
    if not name.endswith("SequenceClassification"):
        return False
    labels = " ".join(map(str, config.id2label.values())).lower()
    task = str(getattr(config, "finetuning_task", "")).lower().replace("-", "")
    return config.num_labels == 1 or task in _PAIR_TASKS or any(x in labels for x in _PAIR_LABELS)


def _positions(network: Any) -> int | None:
    """How many tokens it has positions for. RoBERTa and its kin count from past the padding."""
    count = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(count, int) or count < 1:
        return None
    tables = (getattr(module, "position_embeddings", None) for module in network.modules())
    table = next((table for table in tables if isinstance(table, nn.Embedding)), None)
    if table is None or table.padding_idx is None:
        return count
    return min(count, table.num_embeddings - table.padding_idx - 1)


def _tokenizer_limit(repository: Repository, folder: str, must_know: bool) -> int | None:
    settings = repository.json(folder, "tokenizer_config.json", must_know) or {}
    limit = settings.get("model_max_length", settings.get("max_len"))
    return int(limit) if isinstance(limit, int | float) and 0 < limit < _NO_LIMIT else None


def length_limit(
    repository: Repository, network: Any, pipeline: Pipeline | None, truncates: bool
) -> int | None:
    """The most tokens that the model takes or, if it `truncates`, that it is given."""
    positions, folder = _positions(network), pipeline.folder if pipeline else ""
    if not truncates:
        return positions or _tokenizer_limit(repository, folder, must_know=False)
    stated = pipeline and pipeline.max_length
    stated = stated or _tokenizer_limit(repository, folder, must_know=pipeline is not None)
    return min(filter(None, (stated, positions)), default=None)


def longest(shape: InputShape) -> int:
    size = dict(shape.dynamic).get(len(shape.shape) - 1)
    return size.high if size else max(shape.shape[-1:], default=1)


def preprocessor(
    location: str, tokenizer: Any, prompt: str, named: Sequence[str], limit: int | None
) -> PromptAndTruncate:
    """The module that adds the prompt, unless a text has it or a `named` one, and truncates."""
    if tokenizer is None or tokenizer.truncation_side != "right":
        reason = f"{location} has no tokenizer that truncates on the right"
        raise no_prompt(prompt, reason) if prompt else too_long(location, limit)
    tokens = prompt_tokens(tokenizer, prompt) if prompt else []
    if tokens is None:
        raise no_prompt(prompt, f"the tokenizer of {location} joins it to the text after it")
    known = [tokens_of(tokenizer, x.rstrip()) for x in dict.fromkeys([prompt, *named]) if prompt]
    padding = tokenizer.pad_token_id or 0
    return PromptAndTruncate(
        special_tokens_of(tokenizer), tokens, known, limit or _NO_LIMIT, padding
    )


def no_prompt(prompt: str, reason: str) -> TensmithError:
    return TensmithError(
        f"the prompt {prompt!r} cannot be compiled in: {reason}.\n"
        "Compile with --prompt '', and put it before each text yourself."
    )


def too_long(location: str, limit: int | None) -> TensmithError:
    return TensmithError(
        f"{location} stops at {limit} tokens (its max_seq_length), but --input-shape allows more."
        f"\nLeave that option out, or give a length of at most {limit}."
    )


def check_lower_case(repository: Repository, tokenizer: Any) -> None:
    """Checks that the tokenizer lower-cases, as tokens cannot be lower-cased afterwards."""
    text = "The Cat SAT"
    if tokenizer is None or tokenizer(text)["input_ids"] != tokenizer(text.lower())["input_ids"]:
        raise refusal(repository, "do_lower_case=True with a tokenizer that keeps capitals")
