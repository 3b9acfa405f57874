import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def gpu():
    """Without a GPU these tests fail, since a skip would look like a pass."""
    if not torch.cuda.is_available():
        pytest.exit("tests/gpu needs an NVIDIA GPU and a CUDA build of torch", returncode=1)
