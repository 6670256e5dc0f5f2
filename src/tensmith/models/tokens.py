"""Adds a prompt to tokenised texts and truncates them, as sentence-transformers does to strings.

With the prompt `query :` and a limit of 6 tokens:

    [CLS] a b c d [SEP]    becomes    [CLS] query : a b [SEP]

A text that begins with a known prompt keeps it, so a caller can still choose one for each text.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Beginnings of texts that a tokenizer might join to the end of a prompt.
_PROBES = ("a cat", "The cat", "1 cat", "(cat)", " cat", "élan", "猫", "")
_LONGEST = 1 << 30  # of any length or limit


def special_tokens_of(tokenizer: Any) -> tuple[int, int]:
    """How many special tokens a tokenizer puts before a text, and how many after."""
    is_special = tokenizer(_PROBES[0], return_special_tokens_mask=True)["special_tokens_mask"]
    return is_special.index(0), is_special[::-1].index(0)


def tokens_of(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])


def prompt_tokens(tokenizer: Any, prompt: str) -> list[int] | None:
    """The prompt's tokens, or None if the tokenizer merges them with the text that follows."""
    own = tokens_of(tokenizer, prompt.rstrip())
    is_separate = all(
        tokens_of(tokenizer, prompt + text) == own + tokens_of(tokenizer, text) for text in _PROBES
    )
    return own if is_separate else None


def _least(length: int, limit: int) -> int:
    """`min`, without a comparison. torch.export would keep only the side that its example takes."""
    is_over = (length - limit + _LONGEST) // _LONGEST
    return length - is_over * (length - limit)


class PromptAndTruncate(nn.Module):
    """Takes tokens padded at either end, and gives them padded at the right."""

    prompt: Tensor

    def __init__(
        self,
        special: tuple[int, int],
        prompt: Sequence[int],
        known: Sequence[Sequence[int]],
        limit: int,
        padding: int,
    ) -> None:
        super().__init__()
        self.before, self.after = special
        self.most_added, self.limit, self.padding = len(prompt), limit, padding
        self.known = [torch.tensor(tokens) for tokens in known if tokens]
        self.register_buffer("prompt", torch.tensor([*prompt, padding]))  # It is never empty.

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        last, given = ids.shape[1] - 1, mask.sum(1, keepdim=True)
        left_padding = (mask.cumsum(1) == 0).sum(1, keepdim=True)
        added = torch.full_like(given, self.most_added)
        for tokens in self.known:
            start = left_padding + self.before + torch.arange(len(tokens))
            has_it = (ids.gather(1, start.clamp(max=last)) == tokens).all(1, keepdim=True)
            added = added.masked_fill(has_it & (self.before + len(tokens) <= given), 0)

        kept = (given + added).clamp(max=self.limit)
        place = torch.arange(_least(ids.shape[1] + self.most_added, self.limit))[None]
        is_kept, is_end = place < kept, place >= kept - self.after
        in_prompt = place - self.before
        is_prompt = (in_prompt >= 0) & (in_prompt < added) & ~is_end

        source = torch.where(in_prompt < 0, place, place - added)
        source = torch.where(is_end, place - kept + given, source)
        source = (source + left_padding).clamp(0, last)

        moved = {name: tensor.gather(1, source) for name, tensor in inputs.items()}
        prompt = self.prompt[in_prompt.clamp(0, self.most_added)]
        ids = torch.where(is_prompt, prompt, moved["input_ids"]).masked_fill(~is_kept, self.padding)
        return moved | {"input_ids": ids, "attention_mask": is_kept.to(mask.dtype)}
