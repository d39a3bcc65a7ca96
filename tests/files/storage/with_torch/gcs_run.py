"""Saves to `gs://`, against an emulator on the loopback address.

It is a script, because TensorStore reads its variables only once.
"""

import os
import socket
import sys

from gcp_storage_emulator.handlers import objects

download = objects.download


def download_with_generation(request, response, storage, *args, **kwargs):
    """The real service sends this header, which TensorStore needs and the emulator lacks."""
    download(request, response, storage, *args, **kwargs)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]


def start_emulator():
    objects.download = download_with_generation
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    host = f"127.0.0.1:{port}"
    os.environ.update(
        **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{host}"),
        **dict.fromkeys(["GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"], host),
        **dict.fromkeys(["FSSPEC_GCS_TOKEN", "FSSPEC_GS_TOKEN"], "anon"),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
        NO_GCE_CHECK="true",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="runs")
    server.start()
    return server


def check_round_trips():
    import numpy as np
    import pytest

    import jax_ema
    from jax_ema import checkpoint, pytorch

    pytorch.write("gs://runs/w.pt", ema={"a.weight": np.ones(3, "f4")})
    assert jax_ema.read("gs://runs/w.pt").ema()["a.weight"].tolist() == [1, 1, 1]
    for value in (1.0, 2.0):
        checkpoint.save("gs://runs/orbax/1", {"ema": {"w": np.full(3, value)}}, overwrite=True)
        assert checkpoint.load_ema("gs://runs/orbax")["w"].tolist() == [value] * 3
    restored = checkpoint.restore("gs://runs/orbax", {"ema": {"w": np.zeros(3)}})
    assert restored["ema"]["w"].tolist() == [2, 2, 2]

    with pytest.raises(jax_ema.CheckpointError, match="brackets"):
        checkpoint.save("gs://runs/sweep[1]/1", {"w": np.ones(3)})


def check_seeded_writes():
    from destinations import check_one_write

    kinds = ["orbax", "orbax", "file", "shards"]
    assert sum(check_one_write("gs://runs/any", seed, kinds, None) for seed in range(10)) > 4


if __name__ == "__main__":
    emulator = start_emulator()
    try:
        {"round trips": check_round_trips, "seeded writes": check_seeded_writes}[sys.argv[1]]()
    finally:
        emulator.stop()
