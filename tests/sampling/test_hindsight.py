import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import marl_replay as mr
from tests.play import goal_reward, goal_space, one_life, reached


def climb(desired=9, ends="truncated"):
    """Achieves 0, 1, 2, 3."""
    seen = [{"achieved_goal": [i], "desired_goal": [desired]} for i in range(4)]
    return one_life(seen, [-1] * 3, ends, seen=spaces.Dict(goal_space()))


def relabelled(store, *, ratio=1, strategy="future", terminated_fn=None, reward_fn=goal_reward, **options):
    hindsight = mr.Hindsight(reward_fn, strategy=strategy, ratio=ratio, terminated_fn=terminated_fn)
    return mr.AgentSampler(store, hindsight=hindsight, gamma=0.5, seed=0, **options)


def pick(batch, step, goal):
    newest = [batch.obs[key].reshape(len(batch.index), -1)[:, -1] for key in ("achieved_goal", "desired_goal")]
    return np.flatnonzero((newest[0] == step) & (newest[1] == goal))[0]


def test_final_takes_the_last_achieved_goal():
    batch = relabelled(climb(), strategy="final").sample_episodes(1)

    assert batch.obs["desired_goal"].ravel().tolist() == [3, 3, 3] and batch.reward.tolist() == [[-1, -1, 0]]


@pytest.mark.parametrize(("terminated_fn", "wanted"), [(reached, (-1, 2, 0)), (None, (-1.25, 3, 0.125))])
def test_relabelling_ends_a_window_at_success_only_with_terminated_fn(terminated_fn, wanted):
    batch = relabelled(climb(), terminated_fn=terminated_fn, n_step=3).sample(200)
    i = pick(batch, step=0, goal=2)

    assert (batch.reward[i], batch.next_obs["achieved_goal"][i, 0], batch.discount[i]) == wanted


@pytest.mark.parametrize(("desired", "terminated"), [(3, False), (9, True)])
def test_a_success_for_the_old_goal_becomes_a_truncation_but_a_death_stands(desired, terminated):
    batch = relabelled(climb(desired, "terminated"), strategy="episode", terminated_fn=reached).sample(200)
    i = pick(batch, step=2, goal=1)

    assert (batch.terminated[i], batch.truncated[i], batch.discount[i]) == (
        terminated,
        not terminated,
        0.5 * (not terminated),
    )


def test_hindsight_combines_with_priorities_history_and_windows():
    store = climb()
    batch = relabelled(store, strategy="final", history=2, n_step=2, priority=mr.Priority()).sample(50)
    i = pick(batch, step=1, goal=3)

    assert (batch.obs["achieved_goal"][i].ravel().tolist(), batch.obs["desired_goal"][i].ravel().tolist()) == (
        [0, 1],
        [3, 3],
    )
    assert (batch.reward[i], batch.discount[i], batch.index[i]) == (-1, 0.25, mr.AgentSampler(store).all().index[1])
    assert (store.obs["desired_goal"][0, :4] == 9).all()


@pytest.mark.parametrize(("strategy", "goals"), [("future", [2, 3]), ("episode", [1, 2, 3])])
def test_goals_are_uniform_and_the_ratio_holds(strategy, goals):
    batch = relabelled(climb(), strategy=strategy, ratio=0.8).sample(9000)

    drawn, counts = np.unique(batch.obs["desired_goal"][batch.relabeled & (batch.index == 1)], return_counts=True)
    assert drawn.tolist() == goals and stats.chisquare(counts).pvalue > 1e-3
    assert batch.relabeled.mean() == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("name", ["reward_fn", "terminated_fn"])
def test_a_function_that_returns_one_value_for_a_batch_is_refused(name):
    with pytest.raises(ValueError, match=rf"{name} must return shape \(4,\)"):
        relabelled(climb(), **{name: lambda *_: False}).sample(4)


@pytest.mark.parametrize(("padding", "before"), [("zeros", 0), ("repeat", 3)])
def test_a_goal_as_large_as_an_image_is_relabelled(padding, before):
    seen = [{"achieved_goal": np.full(70, i), "desired_goal": np.full(70, 9)} for i in range(4)]
    store = one_life(seen, ends="truncated", seen=spaces.Dict(goal_space(70)))

    batch = relabelled(store, strategy="final", history=2, padding=padding).sample_episodes(1)

    assert batch.obs["desired_goal"][0].mean(-1).tolist() == [[before, 3], [3, 3], [3, 3]]
    assert (batch.next_obs["desired_goal"] == 3).all()
    assert batch.next_obs["achieved_goal"][0].mean(-1).tolist() == [[0, 1], [1, 2], [2, 3]]
