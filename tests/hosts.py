"""Runs a script as several JAX processes, which meet at the loopback address."""

import contextlib
import os
import socket
import subprocess
import sys

import jax


@contextlib.contextmanager
def start(script, *arguments, count=2, devices=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    env |= {"PYTHONPATH": os.path.dirname(__file__), "JAX_COORDINATOR_BIND_ADDRESS": address}
    command = [sys.executable, script, *map(str, arguments), address, str(count)]
    workers = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def run(script, *arguments, **options):
    with start(script, *arguments, **options) as workers:
        assert [worker.wait(240) for worker in workers] == [0] * len(workers)


def join():
    """In the script. Returns its arguments."""
    *arguments, address, count, rank = sys.argv[1:]
    jax.distributed.initialize(address, int(count), int(rank), coordinator_bind_address=address)
    return arguments
