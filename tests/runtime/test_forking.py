"""The locks and the sections that keep a forked child usable."""

from runtime.handmade import run_python

TOOLS = """
        import os, random, signal, threading, time
        from tensmith import TensmithError
        from tensmith.core import forking
        from tensmith.core.forking import delaying_forks, fork_safe

        def in_child(check):
            if os.fork() == 0:
                signal.alarm(20)
                print(check(), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0

        def hold(context, until):
            def work():
                with context:
                    inside.set()
                    until()

            inside = threading.Event()
            threading.Thread(target=work, daemon=True).start()
            inside.wait()
"""


def test_a_child_has_its_own_locks_and_those_of_other_threads_are_free():
    script = """
        plain = fork_safe(threading.Lock())
        reentrant, own = fork_safe(threading.RLock()), fork_safe(threading.RLock())
        for lock in (plain, reentrant):
            hold(lock, threading.Event().wait)
        with own:
            in_child(lambda: (plain.acquire(False), reentrant.acquire(False), own.release()))
        print(plain.acquire(False), reentrant.acquire(False))
    """
    assert run_python(TOOLS + script).splitlines() == ["(True, True, None)", "False False"]


def test_forks_from_any_thread_see_no_section_halfway():
    script = """
        import logging
        halfway, done = set(), threading.Event()

        def change(seed):
            pause = random.Random(seed).random
            while not done.is_set():
                with delaying_forks(), delaying_forks():
                    halfway.add(seed)
                    time.sleep(pause() / 1000)
                    logging.getLogger("any")  # It takes a lock that a fork takes too.
                    halfway.remove(seed)
                time.sleep(pause() / 1000 * seed)

        def look():
            with delaying_forks():
                return len(halfway)

        for seed in range(3):
            threading.Thread(target=change, args=(seed,)).start()
        for _ in range(20):
            in_child(look)
            with delaying_forks():  # as a DataLoader does during calibration
                in_child(look)
        done.set()
    """
    assert run_python(TOOLS + script).split() == ["0"] * 40


def test_a_fork_during_the_first_section_takes_no_lock_that_the_section_needs():
    script = """
        import logging
        began, acquire = threading.Event(), forking._GATE._changed.acquire

        def log():
            began.wait()
            with delaying_forks():
                logging.getLogger("any")

        def late():  # The fork's own handler lets the section go first.
            began.set()
            time.sleep(0.2)
            acquire()

        forking._GATE._changed.acquire = late
        threading.Thread(target=log).start()
        in_child(lambda: "forked")
    """
    assert run_python(TOOLS + script).split() == ["forked"]


def test_a_section_that_waits_for_the_fork_is_no_deadlock():
    script = """
        def build():
            try:
                with delaying_forks():
                    return "built"
            except TensmithError as error:
                return error

        forking.LONGEST_WAIT_SECONDS = 0.1
        hold(delaying_forks(), threading.Event().wait)
        in_child(build)
        print(build())
    """
    child, parent = run_python(TOOLS + script).splitlines()
    assert "forked in the middle of another thread's build" in child and parent == "built"
