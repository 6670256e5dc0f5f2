"""A process forks while another of its threads uses a compiled model."""

import pytest
from runtime.handmade import run_python

SCRIPT = """
    import os, signal, threading, time, torch, tensmith

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("a", torch.zeros(1 << 17))
            self.register_buffer("b", torch.zeros(1 << 17))

        def forward(self, x):
            if torch.compiler.is_exporting():
                os.write(tracing, b"!")
                time.sleep(0.2)
            self.a.add_(1), self.b.add_(1)
            return x + self.a[-1] + self.b[0]

    def in_child():
        if os.fork() == 0:
            signal.alarm(20)
            a, b = model.a.numpy(), model.b.numpy()
            count = float(a[0])
            is_whole = (a == count).all() and (b == count).all()
            print(is_whole and float(fast(x)[0]) == 2 * count + 2, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0

    def call_until_done():
        while not done.is_set():
            fast(x)

    torch.set_num_threads(2)
    model, x, done = Model(), torch.zeros(3), threading.Event()
    fast, (has_begun, tracing) = tensmith.compile(model), os.pipe()
    caller = threading.Thread(target=call_until_done, daemon=True)
    caller.start()
    os.read(has_begun, 1)
    for _ in range(15):  # The first comes during the build, and the others amid calls.
        in_child()
        fast(x)
    done.set(), caller.join()

    # This thread has used PyTorch's workers, which a child lacks and `verify` needs.
    wide = torch.ones(1 << 20).sin()
    if os.fork() == 0:
        signal.alarm(60)
        tensmith.verify(tensmith.compile(torch.cos, (wide,)), (wide,))
        print(torch.get_num_threads(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0 and wide.cos().min() > 0.6
"""


@pytest.mark.long
def test_a_child_has_whole_state_and_can_call_and_build():
    assert run_python(SCRIPT).split() == [*["True"] * 15, "2"]
