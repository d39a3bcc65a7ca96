"""Runs the checker that lies beside a folder of sample checkpoints, on a corrected copy.

Usage: python .ci/check_samples.py CHECKER FOLDER
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

# These answers were saved in another type than torch.load and Orbax find in the checkpoint.
STORED_TYPES = {
    "nemo_main_beside_ema": {"net.bn.num_batches_tracked": "int64"},
    "orbax_0_5_manager": {"w": "float32"},
}

checker, samples = sys.argv[1:]
with tempfile.TemporaryDirectory() as scratch:
    copy = Path(shutil.copytree(samples, f"{scratch}/samples", copy_function=shutil.copyfile))
    for case, types in STORED_TYPES.items():
        for file in sorted((copy / case).glob("expected_*.safetensors")):
            file.parent.chmod(0o700)
            answer = load_file(file)
            exact = {name: answer[name].astype(dtype) for name, dtype in types.items()}
            assert all((exact[name] == answer[name]).all() for name in types)
            save_file(answer | exact, file)
    sys.exit(subprocess.run([sys.executable, "-W", "ignore", checker, copy]).returncode)
