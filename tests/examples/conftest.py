import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Most tests train in this process, so they undo what a run sets for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    torch.set_flush_denormal(False)
    torch.set_default_device(None)
