import os
import time

import psutil
import pytest
import torch.distributed as dist

from torchstow import lab

pytestmark = pytest.mark.slow


def test_a_failing_rank_is_reported_and_the_others_are_stopped(tmp_path):
    def work():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if dist.get_rank() == 1:
            raise ValueError(f"rank {os.environ['RANK']} of {dist.get_world_size()}")
        time.sleep(600)

    with pytest.raises(RuntimeError, match="ValueError: rank 1 of 2"):
        lab.on_ranks(2, work)
    assert [psutil.pid_exists(int(name)) for name in os.listdir(tmp_path)] == [False, False]
