"""Proves that what a model writes to Python state cannot change a later result, or refuses it.

Two calls are traced in a row, and again with the state put back between them: the second call must
compute the same both times. That leaves values which go on changing, such as a counter that
matters only after a hundred calls. They become `Unknown`, as do random generators and clocks, and
every way through the branches on them must compute the same too.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tensmith.errors import TensmithError
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.changes.effects import Effect, Replay, hidden_state
from tensmith.frontends.torch.changes.guards import EVERY_KEY
from tensmith.frontends.torch.changes.places import MISSING, Elements, Place, Write, apply
from tensmith.frontends.torch.changes.reach import Reach, is_unrepeatable
from tensmith.frontends.torch.changes.unknown import Path, Unknown, unknown_to
from tensmith.frontends.torch.internals import is_traced
from tensmith.frontends.torch.numbering import Numbering
from tensmith.frontends.torch.tracer import Trace, Tracer

_MAX_PATHS = 8


@dataclass(frozen=True)
class Settlement:
    """Which of a trace's effects are replayed, and which the guards ignore."""

    replay: Replay = field(default_factory=Replay)
    ignored: dict[Place, Collection[Any]] = field(default_factory=dict)  # by the guards
    withholds: bool = False  # some writes, which eager would make and compiled calls do not


def settle(tracer: Tracer, call: Call, trace: Trace) -> Settlement:
    reach, effects = tracer.reach, trace.effects
    volatile, growing = [effect.write for effect in effects], set[Place]()
    is_simple = all(_overwrites_unread_tensor(x.write, trace) for x in effects)
    if not is_simple or reach.may_have_drawn:
        volatile, growing = _rehearse(tracer, call, effects)
    slots = {write.slot for write in volatile}
    ignored = defaultdict[Place, Any](set)
    for place, key in slots:
        ignored[place].add(key)
    ignored.update(dict.fromkeys(growing, EVERY_KEY))
    if not any(effect.is_traced for effect in effects):
        apply(effect.write for effect in effects)  # Later calls would find them made, and agree.
        reach.follow_new_values()
        return Settlement(ignored=dict(ignored))

    def is_volatile(effect: Effect) -> bool:
        return effect.write.key in ignored.get(effect.write.place, ())

    stored = [x for x in effects if trace.depends_on_inputs(x)]
    # The plain values beside a cache, such as its length, are true only if it is there.
    withholds = any(x.is_traced and x not in stored and not is_volatile(x) for x in effects)
    lists = {x.write.place for x in stored if x.write.place.is_sequence}
    replayed = [
        x
        for x in effects
        if x in stored
        or (x.write.place in lists and (x.structure or not x.is_traced))
        or not (x.is_traced or withholds or is_volatile(x))
    ]
    for write in (x.write for x in stored if not is_volatile(x)):
        ignored[write.place].add(write.key)
    return Settlement(Replay(replayed, growing), dict(ignored), withholds)


def _overwrites_unread_tensor(write: Write, trace: Trace) -> bool:
    """Whether it replaces a tensor that was never read, as `weight_norm` harmlessly does."""
    are_tensors = isinstance(write.old, Tensor) and isinstance(write.new, Tensor)
    return are_tensors and not is_traced(write.old) and id(write.old) not in trace.observer.tensors


def _rehearse(
    tracer: Tracer, call: Call, effects: Sequence[Effect]
) -> tuple[list[Write], set[Place]]:
    """Gives the writes that each call makes anew, and the containers whose lengths they change."""
    reach, numbering = tracer.reach, Numbering()
    names = [effect.write.name for effect in effects]

    def twice(between: Callable[[], None]) -> Trace | None:
        try:
            return tracer.trace([call, call], between=between)
        except TensmithError:
            return None

    fresh, warm = twice(reach.restore), twice(lambda: None)
    if not (fresh and warm and fresh.outline(numbering) == warm.outline(numbering)):
        raise _unrepeatable(reach) if _sources(reach) and not names else hidden_state(names)
    volatile = [effect.write for effect in warm.effects]
    growing = {x.place for x in volatile if x.old is MISSING or x.new is MISSING}
    changing = [x.write for x in warm.effects if not x.is_traced and x.write.place not in growing]
    # A whole container or array is unknown through the entries that hold it.
    wholes = {
        id(x.place.target) for x in volatile if x.place in growing or isinstance(x.place, Elements)
    }
    slots = [x.slot for x in changing if not isinstance(x.place, Elements)]
    slots += reach.slots_of(lambda value: id(value) in wholes)
    expected = fresh.outline(numbering, with_effects=False)
    known = {write.slot for write in volatile}

    def are_harmless(slots: Sequence[tuple[Place, Any]]) -> bool:
        paths = [Path({})] if slots else []
        for count, path in enumerate(paths):
            if count == _MAX_PATHS:
                return False
            trace = twice(lambda path=path: _make_unknown(reach, slots, path))  # type: ignore[misc]
            if not trace or path.needed_value or trace.outline(numbering, False) != expected:
                return False
            # A write on a rare path might be read by a later call.
            if any(x.write.slot not in known and x.write.slot not in slots for x in trace.effects):
                return False
            paths += path.forks()
        return True

    if not are_harmless([*slots, *_sources(reach)]):
        is_state = not _sources(reach) or not are_harmless(slots)
        raise hidden_state([x.name for x in volatile]) if is_state else _unrepeatable(reach)
    return volatile, growing


def check_after(tracer: Tracer, earlier: Call, call: Call) -> None:
    """Refuses a model whose result for `call` depends on what another call has written."""
    numbering = Numbering()
    try:
        fresh = tracer.trace([earlier, call], between=tracer.reach.restore)
        warm = tracer.trace([earlier, call], between=lambda: None)
    except TensmithError:  # Eager has no result for that order of calls either.
        return
    if fresh.outline(numbering) != warm.outline(numbering):
        raise hidden_state([write.name for write in warm.earlier_writes])


def _sources(reach: Reach) -> list[tuple[Place, Any]]:
    return reach.slots_of(is_unrepeatable)


def _make_unknown(reach: Reach, slots: Sequence[tuple[Place, Any]], path: Path) -> None:
    unknown = Unknown(path)
    for place, key in slots:
        value: Any = place.before.get(key)
        is_shared = is_unrepeatable(value) and callable(value)
        place.write({key: unknown_to(reach.entered, value, unknown) if is_shared else unknown})


def _unrepeatable(reach: Reach) -> TensmithError:
    names = [place.name(key) for place, key in _sources(reach)]
    return TensmithError(
        f"the model's result depends on {' or '.join(names[:3])}, which gives another value each "
        "time, and compiled code would keep the first. Pass that value in as a tensor."
    )
