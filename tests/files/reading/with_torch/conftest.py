import pytest
import torch

import jax_ema


@pytest.fixture
def read(cli):
    def save_and_read(tree, name="file.pt", **options):
        torch.save(tree, name)
        return jax_ema.read(name, **options)

    return save_and_read
