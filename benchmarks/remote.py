"""Bytes, requests and time to read from S3, against downloading the whole file.

Usage: python benchmarks/remote.py

The server is moto, in this process, and waits 20 ms before each answer.
"""

import tempfile
import time

import torch
from bucket import serve
from measure import machine, table

import jax_ema
from jax_ema._files.reading.views import report

if __name__ == "__main__":
    machine()
    shapes = [(1024, 256), (1024,)] * 48
    copies = [{f"{i}.weight": torch.randn(s) for i, s in enumerate(shapes)} for _ in range(4)]
    run = {"model": copies[0], "ema": copies[1], "opt": {"m": copies[2], "v": copies[3]}}
    with serve() as bucket, tempfile.TemporaryDirectory() as folder:
        torch.save(run, f"{folder}/run.pt")
        bucket.fs.put_file(f"{folder}/run.pt", "runs/run.pt")
        size, bucket.latency = bucket.fs.size("runs/run.pt"), 0.02
        cases = {
            "Download the file": lambda: bucket.fs.cat_file("runs/run.pt", start=0, end=size),
            "inspect": lambda: report.make(jax_ema.read("s3://runs/run.pt")),
            "Take the average": lambda: dict(jax_ema.read("s3://runs/run.pt").ema()),
        }
        rows = []
        for name, case in cases.items():
            bucket.reset()
            began = time.perf_counter()
            case()
            rows.append(
                (name, sum(bucket.sizes) / size, len(bucket.sizes), time.perf_counter() - began)
            )
    table([f"{size / 1e6:.0f} MB, four copies", "Share of its bytes", "Requests", "Seconds"], rows)
