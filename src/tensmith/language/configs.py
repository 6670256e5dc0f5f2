"""The configurations that autotuning chooses from, and their pruning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.errors import TensmithError

_SETTINGS = ("num_warps", "num_ctas", "num_stages", "maxnreg")


@dataclass(eq=False)
class Config:
    """Values for some of a kernel's parameters, and settings for a GPU.

    `pre_hook` gets a dict of all the arguments before each launch with this configuration.
    """

    kwargs: dict[str, Any]
    num_warps: int | None = 4
    num_stages: int | None = 3
    num_ctas: int | None = 1
    maxnreg: int | None = None
    pre_hook: Callable[[dict[str, Any]], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kwargs, Mapping):
            raise TensmithError(f"a Config takes a dict of arguments, got {self.kwargs!r:.80}")

    def all_kwargs(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {**self.kwargs, **{name: x for name, x in settings.items() if x is not None}}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Config):
            return NotImplemented
        return self.all_kwargs() == other.all_kwargs() and self.pre_hook == other.pre_hook

    def __hash__(self) -> int:
        return hash(frozenset(self.all_kwargs()))  # Only the names: a value may be a list.

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())


@dataclass(frozen=True)
class Pruning:
    """The entries of `prune_configs_by`."""

    early_config_prune: Callable[..., Sequence[Config]] | None = None
    perf_model: Callable[..., float] | None = None
    top_k: float = 1.0  # how many the model keeps: a count, or as a float a share

    @staticmethod
    def of(entries: Mapping[str, Any]) -> "Pruning":
        names = Pruning.__match_args__
        if unknown := [name for name in entries if name not in names]:
            raise TensmithError(f"prune_configs_by takes {', '.join(names)}, not {unknown[0]!r}")
        pruning = Pruning(**{name: x for name, x in entries.items() if x is not None})
        top_k = pruning.top_k
        is_count = isinstance(top_k, int) and top_k >= 1
        if not (is_count or (isinstance(top_k, float) and 0 <= top_k <= 1)):
            raise TensmithError(f"top_k must be a positive int or a float up to 1.0, not {top_k!r}")
        return pruning

    def apply(
        self, configs: Sequence[Config], positional: dict[str, Any], kwargs: Mapping[str, Any]
    ) -> list[Config]:
        kept = list(configs)
        if self.early_config_prune:
            kept = list(self.early_config_prune(kept, positional, **kwargs) or ())
            if not kept:
                raise TensmithError("early_config_prune must keep at least one configuration")
        count = self.top_k if isinstance(self.top_k, int) else max(1, int(len(kept) * self.top_k))
        model = self.perf_model
        if model and len(kept) > count:
            kept.sort(key=lambda config: model(**positional, **kwargs, **config.all_kwargs()))
            del kept[count:]
        return kept
