"""Starts and ends the ranks of a gloo process group."""

import os
import subprocess
import sys

import torch.distributed


def run_two(*arguments):
    """Runs Python twice, with the rank as its last argument."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.path.dirname(__file__)}
    ranks = [subprocess.Popen([sys.executable, *arguments, rank], env=env) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]


def leave():
    """Ends the process once every rank has done its work.

    Python's own shutdown is skipped: a gloo thread that still holds a tensor then aborts it.
    """
    torch.distributed.barrier()
    os._exit(0)
