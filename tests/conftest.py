import gc
import os
import random
import shutil
import signal
from collections import defaultdict

import pytest
import rotation
import torch
from hypothesis import settings

import tensmith
from tensmith.graph.verifier import verify_graph
from tensmith.kernel.verifier import verify_procedure
from tensmith.targets.dump import Dump

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Tests neither use nor fill the user's cache, and ignore the user's settings."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSMITH_")]:
            patch.delenv(name)
        patch.setenv("TENSMITH_CACHE_DIR", str(shared / "cache"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--require-programs", action="store_true", help="fail where `needs` skips")
    parser.addoption("--draw", metavar="SEED", help="draws the cases that rotate by commit")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    given = getattr(config, "workerinput", {}).get("draw") or config.getoption("--draw")
    rotation.seed = given or rotation.seed_of_commit()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["draw"] = rotation.seed  # A commit may come while the workers start.


def pytest_report_header():
    return f"cases that rotate: --draw={rotation.seed}"


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus:  # With -q there is no header.
        terminalreporter.write_line(pytest_report_header())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sample(count)`, all but so many cases are `long`."""
    cases = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sample"):
            cases[item.nodeid.partition("[")[0], *mark.args].append(item)
    for (name, count), group in cases.items():
        for item in random.Random(name).sample(group, len(group))[count:]:
            item.add_marker("long")


def pytest_collection_finish():
    # Tracing makes objects by the million, and collections would take a sixth of the time.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if missing := [name for name in mark.args if not shutil.which(name)]:
            stop = pytest.fail if item.config.getoption("--require-programs") else pytest.skip
            stop(f"needs {' and '.join(missing)}, which .ci/run installs")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def verified_stages():
    """What each stage of any build makes goes through the verifier of its IR."""
    show_graph, show_procedure = Dump.graph, Dump.procedure

    def graph(dump, stage, graph):
        verify_graph(graph)
        return show_graph(dump, stage, graph)

    def procedure(dump, procedure):
        verify_procedure(procedure)
        return show_procedure(dump, procedure)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dump, "graph", graph)
        patch.setattr(Dump, "procedure", procedure)
        yield


@pytest.fixture
def builds():
    """Gains an entry for each build."""
    seen = []
    with tensmith.register_pre_compile_hook(lambda: seen.append(None)):
        yield seen
