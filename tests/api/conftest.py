import pytest

import tensmith


@pytest.fixture
def builds():
    """Gains an entry for each build."""
    seen = []
    with tensmith.register_pre_compile_hook(lambda: seen.append(None)):
        yield seen
