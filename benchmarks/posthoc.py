"""Post-hoc averages against truly tracked ones on real runs, and what they cost.

Usage: python benchmarks/posthoc.py [sweep] [accuracy] [checkpoints] [claims] [solve] [memory]
    [reconstruct] [merge]
"""

import sys
import tempfile
from pathlib import Path

from measure import machine

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from posthoc_parts import accuracy, speed, sweeps

PARTS = {
    "sweep": sweeps.sweeps,
    "accuracy": accuracy.accuracy,
    "checkpoints": accuracy.checkpoints,
    "claims": accuracy.claims,
    "solve": speed.solve,
    "memory": speed.memory,
    "reconstruct": speed.reconstruct_speed,
    "merge": speed.merge_speed,
}

if __name__ == "__main__":
    machine()
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))
