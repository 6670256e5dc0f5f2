"""`tensmith.autotune`, which times a kernel's configurations and launches the fastest."""

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensmith import testing
from tensmith.errors import TensmithError
from tensmith.language.arguments import is_array, is_tracing, torch_type
from tensmith.language.compiled import CompiledKernel
from tensmith.language.configs import Config, Pruning
from tensmith.language.dtypes import StaticAssertionError, unwrapped
from tensmith.language.launcher import Decorated, Launcher
from tensmith.language.snapshots import Snapshot
from tensmith.language.variant import is_interpreting
from tensmith.runtime.observing import unobserved
from tensmith.testing.timing import time_calls

_QUANTILES = (0.5, 0.2, 0.8)


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    *,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Launcher], "Autotuner"]:
    """Tunes a kernel once for each value of the arguments that `key` names. See docs/kernels.md.

    The choices last as long as the process, whatever `cache_results` says.
    """
    return partial(
        Autotuner,
        configs=list(configs) or [Config({})],
        key=key,
        pruning=Pruning.of(prune_configs_by or {}),
        reset_to_zero=reset_to_zero or (),
        restore_value=restore_value or (),
        pre_hook=pre_hook,
        post_hook=post_hook,
        durations=(25 if warmup is None else warmup, 100 if rep is None else rep),
        do_bench=do_bench,
    )


class Autotuner(Decorated):
    def __init__(
        self,
        fn: Launcher,
        *,
        configs: list[Config],
        key: Sequence[str],
        pruning: Pruning,
        reset_to_zero: Sequence[str],
        restore_value: Sequence[str],
        pre_hook: Callable[..., object] | None,
        post_hook: Callable[..., object] | None,
        durations: tuple[float, float],
        do_bench: Callable[..., Any] | None,
    ) -> None:
        super().__init__(fn, "autotune")
        if not all(isinstance(x, Config) for x in configs):
            raise TensmithError(f"each of the configs of {self.__name__} must be a tensmith.Config")
        self.configs, self.keys = configs, self._parameters("key", key)
        self.reset_to_zero = self._parameters("reset_to_zero", reset_to_zero)
        self.restore_value = self._parameters("restore_value", restore_value)
        self._pre_hook, self._post_hook = pre_hook or self._reset, post_hook
        self._pruning, self._durations, self._do_bench = pruning, durations, do_bench
        self.cache: dict[Hashable, Config] = {}
        self.best_config: Config | None = None  # of the last launch
        self.configs_timings: dict[Config, Any] = {}  # of the last tuning, in milliseconds

    def _parameters(self, role: str, names: Sequence[str]) -> list[str]:
        if isinstance(names, str) or any(name not in self.arg_names for name in names):
            raise TensmithError(
                f"{role} must be a list of parameters of {self.__name__} "
                f"({', '.join(self.arg_names)}), but is {names!r}"
            )
        return list(names)

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> list[CompiledKernel]:
        """Builds each configuration that pruning leaves."""
        configs = self._pruned(args, kwargs)
        return [kernel for config in configs for kernel in self._build(config, args, kwargs)]

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        self.best_config = config = self._choose(grid, args, kwargs)
        keywords = self._keywords(config, args, kwargs)
        if config.pre_hook:
            config.pre_hook(self._named(args, keywords))
        self.fn._launch(grid, *args, **keywords)

    def _choose(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Config:
        if len(self.configs) == 1:
            return self.configs[0]
        named = self._named(args, kwargs)
        key = self._key(named)
        if is_tracing([x for x in named.values() if is_array(x)]) or is_interpreting():
            # Nothing can be timed. Pruning runs anyway, so that a trace records its conditions.
            configs = self._pruned(args, kwargs)
            if self.cache.get(key) in configs:
                return self.cache[key]
            return next((x for x in configs if self._is_usable(x, args, kwargs)), configs[0])
        if key not in self.cache:
            configs = self._pruned(args, kwargs)
            with unobserved():
                self.cache[key] = (
                    configs[0] if len(configs) == 1 else self._tune(configs, grid, args, kwargs)
                )
        return self.cache[key]

    def _key(self, named: Mapping[str, Any]) -> Hashable:
        """The values that `key` names, then the arrays' types, and then their GPU if any."""
        values = [_key_value(named[name]) for name in self.keys if name in named]
        arrays = [named[name] for name in self.arg_names if is_array(named.get(name))]
        gpus = dict.fromkeys(str(x.device) for x in arrays if _is_on_gpu(x))
        return *values, *(str(x.dtype) for x in arrays), *gpus

    def _pruned(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        return self._pruning.apply(self.configs, self._named(args, {}), kwargs)

    def _keywords(
        self, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        chosen = config.all_kwargs()
        for name in (*self.arg_names[: len(args)], *kwargs):
            if name in chosen:
                raise TensmithError(
                    f"autotuning chooses {name} of {self.__name__}: leave it out of the launch"
                )
        return {**kwargs, **chosen}

    def _build(
        self, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[CompiledKernel]:
        built = self.fn.warmup(*args, **self._keywords(config, args, kwargs))
        return built if isinstance(built, list) else [built]

    def _is_usable(self, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            self._build(config, args, kwargs)
        except _unusable():
            return False
        return True

    # Timing

    def _tune(
        self, configs: Sequence[Config], grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Config:
        """Each trial starts from the caller's values, and so does the launch that counts."""
        named, changed = self._named(args, kwargs), {*self.reset_to_zero, *self.restore_value}
        timings: dict[Config, Any] = {}
        for config in configs:
            with suppress(*_unusable()):
                for kernel in self._build(config, args, kwargs):
                    changed.update(kernel.written)
            snapshot = Snapshot(self._arrays(named, changed))
            trial = partial(self._trial, config, grid, args, self._keywords(config, args, kwargs))
            try:
                timings[config] = self._time(trial, snapshot, any(map(_is_on_gpu, named.values())))
            except _unusable():
                timings[config] = [math.inf] * len(_QUANTILES)
            finally:
                snapshot.restore()
        best = min(timings, key=lambda config: np.ravel(timings[config])[0])
        self.configs_timings = timings
        self._pre_hook(named | best.all_kwargs(), reset_only=True)
        return best

    def _time(self, trial: Callable[[], None], snapshot: Snapshot, is_on_gpu: bool) -> Any:
        def fresh_trial() -> None:
            snapshot.restore()
            trial()

        if self._do_bench:
            return self._do_bench(fresh_trial, quantiles=_QUANTILES)
        if is_on_gpu:
            return testing.do_bench(fresh_trial, *self._durations, quantiles=_QUANTILES)
        times = time_calls(trial, *self._durations, prepare=snapshot.restore)
        return np.quantile(times, _QUANTILES).tolist()

    def _trial(
        self, config: Config, grid: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        named, failure = self._named(args, keywords), None
        if config.pre_hook:
            config.pre_hook(named)
        self._pre_hook(named)
        try:
            self.fn._launch(grid, *args, **keywords)
        except Exception as error:
            failure = error
            raise
        finally:
            if self._post_hook:
                self._post_hook(named, exception=failure)

    def _reset(self, named: Mapping[str, Any], reset_only: bool = False) -> None:
        for array in self._arrays(named, self.reset_to_zero):
            if isinstance(array, np.ndarray):
                array.fill(0)
            else:
                array.detach().zero_()

    def _arrays(self, named: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        """The arguments that tuning writes to. One may be None."""
        given = {name: named[name] for name in names if named.get(name) is not None}
        for name, x in given.items():
            is_unfit = isinstance(x, np.ndarray) and (
                not x.flags.writeable or any(step < 0 for step in x.strides)
            )
            if is_unfit or not is_array(x):
                raise TensmithError(
                    f"autotuning resets or restores {name} of {self.__name__}, "
                    "which must be a writable array with no negative stride"
                )
        return list(given.values())


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch_type("Tensor")) and not value.is_cpu


def _key_value(value: Any) -> Hashable:
    if is_array(value):
        return tuple(map(_key_value, value.shape))
    if isinstance(value, tuple | list):
        return tuple(map(_key_value, value))
    if isinstance(value, torch_type("SymInt")):
        from tensmith.frontends.torch.internals import hint_of

        return hint_of(value)
    plain = unwrapped(value)
    return plain if isinstance(plain, Hashable) else repr(plain)


def _unusable() -> tuple[type[Exception], ...]:
    """The errors that rule out a configuration. Any other is a mistake in the kernel."""
    errors = sys.modules.get("triton.runtime.errors")
    of_gpus = (errors.OutOfResources, errors.PTXASError) if errors else ()
    return StaticAssertionError, *of_gpus
