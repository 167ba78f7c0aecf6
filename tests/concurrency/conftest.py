import pytest


@pytest.fixture(params=["shared", "on disk"])
def place(request, tmp_path):
    """The options of a store that other processes can see."""
    return {"shared": True} if request.param == "shared" else {"path": tmp_path / "live"}
