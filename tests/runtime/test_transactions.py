"""State that compiled code writes in place, when a call is cut short or has company."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from runtime.handmade import run_python
from runtime.test_interrupts import on_alarm
from torch import nn

import tensmith
from tensmith import TensmithError

WIDTH, FOREVER = 64, 2**62


class Cache(nn.Module):
    def __init__(self, length=512):
        super().__init__()
        self.weight = nn.Buffer(torch.eye(WIDTH) + 1)
        self.rows, self.position = (
            nn.Buffer(torch.zeros(length, WIDTH)),
            nn.Buffer(torch.tensor([0])),
        )

    def append(self, x, last):
        """It fails after its writes if `last` is out of range."""
        self.rows[self.position] = x @ self.weight
        self.rows[-1, :8] += 1
        self.position += 1
        return self.rows[last]

    def forward(self, x, turns):
        """The loop reads `turns` at every turn, so another thread can end it."""
        row = self.append(x, self.position.clone())
        start = torch.tensor(0), row
        return torch.while_loop(lambda n, y: n < turns, lambda n, y: (n + 1, y + 0), start)[1]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model, x, path = Cache(), torch.ones(1, WIDTH), tmp_path_factory.mktemp("cache") / "m.tsm"
    entries = {"forward": (x, torch.tensor(1)), "append": (x, torch.tensor([0]))}
    fast = tensmith.compile(model, entries=entries, threads=2)
    fast.save(path)
    return model, fast, path


X, ONCE = np.ones((1, WIDTH), np.float32), np.array(1)

# The start of each script below.
TOOLS = """
        import itertools, os, shutil, signal, sys, threading, time
        import numpy as np
        import tensmith

        X, ONCE = np.ones((1, 64), np.float32), np.array(1)

        def calls_in(state):
            (count,), rows = state["position"], state["rows"]
            assert (rows[:count] == 65).all() and not rows[count:-1].any()
            assert (rows[-1, :8] == count).all()
            return count

        def during_a_call(model, action):
            def call():
                try:
                    ends.append(model(X, turns)[0, 0])
                except tensmith.TensmithError as error:
                    ends.append(error)

            ends, turns, rows = [], np.array(2**62), model.state._arrays["rows"]
            before = rows[-1, 0]
            (caller := threading.Thread(target=call, daemon=True)).start()
            while rows[-1, 0] == before:
                time.sleep(0.001)
            action()
            turns[()] = 0
            caller.join()
            return ends[0]

        def at_point(number, handler, call):
            "Python runs a signal's handler as a function starts, or as a built-in one returns."
            def count(frame, event, argument):
                if event in ("call", "c_return") and next(points) == number:
                    handler()

            points = itertools.count()
            try:
                sys.setprofile(count)
                call()
            except (KeyboardInterrupt, tensmith.TensmithError) as error:
                sys.last_value = error  # as at a prompt, where its frames stay alive
            finally:
                sys.setprofile(None)

        model = tensmith.load(sys.argv[1])
        append = model.entries["append"]
        model(X, ONCE), append(X, np.array([0]))
"""


@pytest.mark.parametrize("is_loaded", [True, False], ids=["loaded", "in the process"])
def test_ctrl_c_undoes_the_rows_that_a_call_has_written(built, is_loaded):
    def interrupt(*_):
        if rows[1].any() and not handled:
            handled.append(True)
            raise KeyboardInterrupt

    if is_loaded:
        model, convert = tensmith.load(built[2]), np.asarray
        rows, position = model.state._arrays["rows"], model.state._arrays["position"]
    else:
        model, convert = built[1], torch.as_tensor
        rows, position = built[0].rows.numpy(), built[0].position.numpy()
    model(convert(X), convert(ONCE))
    before, handled = rows.copy(), []
    with pytest.raises(KeyboardInterrupt), on_alarm(interrupt, interval=0.05):
        model(convert(X), convert(FOREVER))
    assert np.array_equal(rows, before) and position == 1
    assert (model(convert(2 * X), convert(ONCE)) == 130).all() and position == 2


def test_ctrl_c_at_any_point_leaves_the_state_whole(built):
    script = """
        from tensmith.runtime.workspace import in_flight

        def interrupt():
            reached.append(True)
            raise KeyboardInterrupt

        calls = (
            lambda: model(X, ONCE),
            lambda: append(X, np.array([0])),
            lambda: append(X, np.array([512])),
        )
        for call in calls:
            seen = set()
            for number in itertools.count():
                model.reset_state()
                model(X, ONCE), append(X, np.array([0]))  # so that each finds an idle workspace
                reached = []
                at_point(number, interrupt, call)
                if not reached:
                    break
                seen.add(calls_in(model.state.copy()))
                assert not in_flight
            print(number > 20, *sorted(seen))
    """
    assert run_python(TOOLS + script, built[2]).splitlines() == ["True 2 3", "True 2 3", "True 2"]


def test_a_handler_that_reads_the_state_during_a_call_is_told_why_it_cannot(built):
    def read(*_):
        if rows.any() and turns:
            try:
                model.state["rows"]
            except TensmithError as error:
                errors.append(str(error))
            turns[()] = 0

    model, turns, errors = tensmith.load(built[2]), np.array(FOREVER), []
    rows = model.state._arrays["rows"]
    with on_alarm(read, interval=0.05):
        assert (model(X, turns) == 65).all()
    assert len(errors) == 1 and "a signal's handler cannot use the state" in errors[0]
    assert model.state["position"] == 1


def test_a_handler_at_any_point_gets_whole_state_or_that_error(built):
    script = """
        def read():
            try:
                seen.append(str(calls_in(model.state.copy())))
            except tensmith.TensmithError as error:
                seen.append("refused" * ("a signal's handler" in str(error)))

        signal.alarm(20)
        seen = []
        for number in itertools.count():
            model.reset_state()
            at_point(number, read, lambda: append(X, np.array([0])))
            if len(seen) == number:
                break
            assert calls_in(model.state) == 1
        print(*(x for x, _ in itertools.groupby(seen)))
    """
    assert run_python(TOOLS + script, built[2]) == "0 refused 1"


@pytest.mark.parametrize("moment", ["running", "being stopped"])
def test_a_child_has_the_state_of_the_last_call_to_finish(built, moment):
    script = """
        from tensmith.runtime.workspace import in_flight

        def fork():
            context = next(iter(in_flight)).workspace.context
            launch = context.parallel_for
            if sys.argv[2] == "being stopped":  # as by Ctrl-C, which makes launches do nothing
                time.sleep(0.05)
                context.parallel_for = context.clock
            if os.fork() == 0:
                signal.alarm(20)
                print(calls_in(model.state), model(X, ONCE)[0, 0], calls_in(model.state))
                sys.stdout.flush()
                os._exit(0)
            context.parallel_for = launch
            assert os.wait()[1] == 0

        print(during_a_call(model, fork), calls_in(model.state))
    """
    assert run_python(TOOLS + script, built[2], moment).splitlines() == ["2 65.0 3", "65.0 3"]


def test_a_file_that_is_overwritten_during_a_call_changes_no_state(built, tmp_path):
    script = """
        def overwrite(size):
            time.sleep(0.02)  # past a tick of the file system's clock
            with open(path, "r+b") as file:
                file.write(b"?" * size)
                file.truncate()

        original, path = sys.argv[1:]
        for size in (0, os.path.getsize(original)):
            model = tensmith.load(shutil.copyfile(original, path))
            model(X, ONCE)
            error = during_a_call(model, lambda: overwrite(size))
            print("overwritten" in str(error), calls_in(model.state))
    """
    assert run_python(TOOLS + script, built[2], tmp_path / "m.tsm").splitlines() == ["True 1"] * 2


def test_sessions_in_several_threads_are_independent(built):
    def fill(value):
        session = model.session()
        together.wait()
        for number in range(200):
            session.entries["append"](value * X, np.array([number]))
            with pytest.raises(TensmithError, match="out of range"):
                session.entries["append"](-X, np.array([512]))
        return session.state

    model, together = tensmith.load(built[2]), threading.Barrier(4, timeout=20)
    with ThreadPoolExecutor(4) as callers:
        for value, state in enumerate(callers.map(fill, (1, 2, 3, 4)), 1):
            assert (state["rows"][:200] == 65 * value).all() and not state["rows"][200:-1].any()
            assert state["position"] == state["rows"][-1, 0] == 200
    assert not model.state["rows"].any()


def test_a_session_does_not_wait_for_the_call_of_another(built):
    script = """
        def other():
            session = model.session()
            print(session(X, ONCE)[0, 0], calls_in(session.state))

        print(during_a_call(model, other), calls_in(model.state))
    """
    assert run_python(TOOLS + script, built[2]).splitlines() == ["65.0 1", "65.0 3"]


@pytest.mark.long
def test_a_cache_of_zeros_takes_no_room_in_the_file_nor_in_memory(tmp_path):
    script = """
        import resource, sys, numpy as np, tensmith
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        load, before = tensmith.load, resident()
        sessions = [(model := load(sys.argv[1])).session() for _ in range(2)]
        print(*(x(np.ones((1, 64), "float32"), np.array([0]))[0, 0] for x in sessions))
        print(resident() - before < 32 << 20)
    """
    model, inputs = Cache(1 << 20), (torch.ones(1, WIDTH), torch.tensor([0]))
    tensmith.compile(model, entries={"append": inputs}).save(path := tmp_path / "m.tsm")
    assert model.rows.nbytes == 256 << 20 and path.stat().st_size < 100_000
    assert run_python(script, path).splitlines() == ["65.0 65.0", "True"]
