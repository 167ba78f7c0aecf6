"""Adding a derived field."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import marl_replay as mr
from marl_replay.batch import FIELDS, values_of
from marl_replay.batch.fields import Field, check_field, derived
from tests.pages import ROOT, blocks
from tests.play import one_life

USE_OF_THE_NEW_FIELD = """
import marl_replay as mr
from gymnasium.spaces import Dict, Discrete

store = mr.Store({"a": Discrete(9), "b": Dict(x=Discrete(9))}, dict.fromkeys("ab", Discrete(2)), 10)
store.begin({"a": 5})
store.add({"a": 0}, {"a": 3, "b": {"x": 4}}, {"a": 0}, {}, {})
store.add({"a": 0, "b": 0}, {"a": 8, "b": {"x": 5}}, {"a": 0, "b": 0}, {}, {})
batch = mr.JointSampler(store).all()
print(batch["a"].obs_change.tolist(), batch.take([1, 0]).to_dict()["obs_change"]["b"]["x"].tolist())
"""


def test_the_file_of_the_architecture_page_is_all_that_a_new_field_needs(tmp_path):
    shutil.copytree(ROOT / "marl_replay", tmp_path / "marl_replay")
    (tmp_path / "marl_replay/batch/derived/obs_change.py").write_text(blocks("docs/architecture.md", "py")[0])

    printed = subprocess.check_output([sys.executable, "-c", USE_OF_THE_NEW_FIELD], cwd=tmp_path, text=True)

    assert printed == "[-2.0, 5.0] [1.0, 0.0]\n"


@pytest.mark.parametrize("delay", [1, {"a": 1, "b": 2}])
def test_an_optional_input_is_there_whether_or_not_the_agents_differ(delay, monkeypatch):
    def compute(values):
        return np.full(values.leading_shape("reward"), values["valid"] is not None)

    monkeypatch.setitem(FIELDS, "new", Field("new", compute=compute, needs=("recent_actions",), may_use=("valid",)))
    sampler = mr.JointSampler(one_life([0, 1], agents="ab"), delay=delay)

    assert values_of(sampler.sample_sequences(1, 1))["new"].tolist() == [[[True]], [[True]]]
    assert values_of(sampler.sample(1))["new"].tolist() == [[False], [False]]


@pytest.mark.parametrize(
    ("compute", "message"),
    [(lambda values: values["obs"], "'new' reads 'obs'"), (lambda values: values["reward"].sum(0), r"begin \(2, 3\)")],
)
def test_a_field_that_reads_too_much_or_loses_an_axis_is_refused(compute, message, monkeypatch):
    monkeypatch.setitem(FIELDS, "new", Field("new", compute=compute, needs=("reward",)))

    with pytest.raises(ValueError, match=message):
        values_of(mr.JointSampler(one_life([0, 1], agents="ab")).sample(3))["new"]


def test_a_field_that_cannot_work_is_refused_when_it_is_defined():
    fields = {
        "named 'size'": Field("size"),
        "no such field": Field("new", needs=("rewards",)),
        "an agent's": Field("new", of_team=True, needs=("reward",)),
    }

    for message, field in fields.items():
        with pytest.raises(ValueError, match=message):
            check_field(field, vars(mr.Batch))
    with pytest.raises(ValueError, match="batch/derived/"):
        derived("new", needs=["reward"])(lambda values: None)
