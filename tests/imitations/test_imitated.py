"""Each imitation runs all its checks in one process, which takes seconds to start."""

import pytest

import imitations

pytestmark = [pytest.mark.slow, pytest.mark.linux]


@pytest.mark.parametrize("machine", ["mps", "windows"])
def test_every_check_passes(machine):
    found = imitations.run(machine, f"imitations.on_{machine}")
    assert found
    if failures := [f"{name}:\n{failure}" for name, failure in found.items() if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
