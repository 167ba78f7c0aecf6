import subprocess
import sys

import pytest

from marl_replay import integrations


def test_no_trainer_is_imported_before_its_adapter_is_used():
    code = "import sys; from marl_replay.integrations import agilerl, sb3, torchrl"
    code += "\nassert not {'torch', 'stable_baselines3', 'torchrl', 'tensordict', 'agilerl'} & set(sys.modules)"

    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("extra", "trainer"), [("sb3", "stable_baselines3"), ("torchrl",) * 2, ("agilerl",) * 2])
def test_a_missing_trainer_names_its_extra(extra, trainer, monkeypatch):
    monkeypatch.setitem(sys.modules, trainer, None)

    with pytest.raises(ImportError, match=rf"marl-replay\[{extra}\]"):
        getattr(integrations, extra).ReplayBuffer  # noqa: B018
