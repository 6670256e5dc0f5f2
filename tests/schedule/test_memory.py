import itertools

from hypothesis import given
from hypothesis import strategies as st

from tensmith.core.symbolic import Dimension, evaluate
from tensmith.schedule.memory import ALIGNMENT, Lifetime, plan_arena

LENGTH = Dimension("L", 1, 64, 16)
buffers = st.lists(
    st.tuples(st.integers(1, 3000), st.integers(0, 2), st.integers(0, 12), st.integers(0, 4)),
    max_size=14,
)


@given(buffers, st.booleans(), st.integers(1, 64))
def test_buffers_that_are_live_together_never_overlap(rows, dynamic, length):
    def size(factor, power):
        return factor * [1, LENGTH.expr, LENGTH.expr * LENGTH.expr][power * dynamic]

    spans = {n: Lifetime(size(*row[:2]), row[2], row[2] + row[3]) for n, row in enumerate(rows)}
    arena = plan_arena(spans)
    values = {LENGTH: length}
    for symbol, candidates in arena.maxima.items():
        values[symbol] = max(evaluate(candidate, values) for candidate in candidates)
    start = {n: evaluate(offset, values) for n, offset in arena.offsets.items()}
    end = {n: start[n] + evaluate(span.bytes, values) for n, span in spans.items()}
    assert all(start[n] % ALIGNMENT == 0 and end[n] <= evaluate(arena.bytes, values) for n in spans)
    for a, b in itertools.combinations(spans, 2):
        if spans[a].first <= spans[b].last and spans[b].first <= spans[a].last:
            assert end[a] <= start[b] or end[b] <= start[a]


def test_a_chain_needs_room_for_two_of_its_tensors():
    arena = plan_arena({n: Lifetime(640, n, n + 1) for n in range(20)})
    assert arena.bytes == arena.live_bytes == 1280


def test_offsets_take_work_in_proportion_to_the_buffers_that_are_live_together():
    """As a decoder's undo logs are, to the end of a call."""
    spans = {n: Lifetime((n + 1) * LENGTH.expr, n, 200) for n in range(200)}
    assert sum(map(len, plan_arena(spans).maxima.values())) <= len(spans)
