from contextlib import closing

import pytest
from rig.jobs import Jobs


@pytest.fixture
def jobs(machine):
    with closing(Jobs(machine)) as made:
        yield made
