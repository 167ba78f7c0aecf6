"""Seeded batches of every sampler, option and classic buffer, as checksums.

`python -m tests.released.golden` rewrites golden.json. Do that only for a change that is meant to alter the draws.
"""

import json
from pathlib import Path

import gymnasium
import numpy as np

import marl_replay as mr
from envs import BitFlipping, Counting
from marl_replay import buffers
from tests.play import RandomPlay, goal_reward, reached
from tests.released.digests import contents, digest

FILE = Path(__file__).with_name("golden.json")

ALIKE = [("vector", "discrete")] * 3
MIXED = [("image", "discrete"), ("nested", "nested"), ("image", "discrete"), ("discrete", "wide")]
STORES = {
    "plain": (ALIKE, {}),
    "short lives": (ALIKE, {"ending": 0.9, "masks": "obs"}),
    "mixed": (MIXED, {"masks": "infos", "state": True, "extras": True}),
    "large": (MIXED, {"compress": True, "state": "large", "extras": "large"}),
    "turns": (MIXED, {"turn_based": True, "masks": "infos", "state": True}),
    "goals": (MIXED[:3], {"goals": True, "extras": True}),
}
OPTIONS = {
    "none": {},
    "windows": {"history": 3, "n_step": 3, "gamma": 0.5},
    "delay": {"history": 2, "padding": "repeat", "delay": 2, "prev_action": True},
    "priority": {"priority": mr.Priority(), "prev_action": True, "device": "cpu"},
}
HINDSIGHT = {
    strategy: {"hindsight": mr.Hindsight(goal_reward, strategy=strategy, terminated_fn=ends), "n_step": n_step}
    for strategy, ends, n_step in [("future", reached, 3), ("final", None, 1), ("episode", reached, 1)]
}
FLAT = ["obs", "next_obs", "action", "reward", "alive", "state", "extras", "augmented_obs", "recent_actions"]


def calls(sampler):
    """What each drawing method gives."""
    batch = sampler.sample(9)
    if batch.weight is not None:
        sampler.update_priorities(batch.index, batch.index % 5)
    batches = [batch, sampler.sample(40), sampler.sample_sequences(5, 3, burn_in=2), sampler.sample_episodes(3)]
    if not isinstance(sampler, mr.IndependentSampler):
        batches.append(sampler.all())
    found = [contents(batch) for batch in [*batches, sampler.latest(), sampler.latest(lane=None)]]
    for batch in batches:
        if isinstance(sampler, mr.JointSampler):
            found.append([batch.flat(name) for name in FLAT if getattr(batch["a"], name) is not None])
        groups = {f"group {number}": [agent] for number, agent in enumerate(batch.agents)}
        data = batch.to_tensordict(groups)
        if isinstance(sampler, mr.JointSampler):  # The first release lacked these.
            data = data.exclude(("next", "reward"), "steps_to_next_obs")
        found.append(sorted((repr(key), value) for key, value in data.items(True, True)))
    return found


def of_samplers(name):
    kinds, settings = STORES[name]
    play = RandomPlay(5, kinds, capacity=90, lanes=2, **settings)
    play.log.clear = play.store.clear = lambda: None
    store = play.run(260).store
    samplers = {
        "one": (mr.AgentSampler, "a"),
        "pooled": (mr.AgentSampler, [("c", 1), "a"]),
        "independent": (mr.IndependentSampler, None),
    }
    if not store.turn_based:
        samplers["joint"] = (mr.JointSampler, None)
        samplers["subteam"] = (mr.JointSampler, [7, "a"])
    return {
        f"{label}, {choice}": digest(calls(kind(store, agents, seed=3, **options)))
        for label, (kind, agents) in samplers.items()
        for choice, options in (HINDSIGHT if name == "goals" else OPTIONS).items()
    }


def recording(env):
    env = mr.record(env, capacity=100)
    for episode in range(3):
        env.reset(seed=episode)
        while env.agents:
            env.step(dict.fromkeys(env.agents, episode))
    return env.store


def of_classic_buffers():
    store = recording(Counting(deaths={"agent_1": 2}))
    goals = recording(BitFlipping(2, 5))
    random = np.random.default_rng(0)
    windows = buffers.NStepBuffer(10, 0, 2, 3, 1, seed=0)
    for _ in range(14):
        windows.insert(random.random((2, 3)), random.random((2, 1)), random.random(2), random.integers(2, size=2))
    found = {
        "multi-agent": buffers.MultiAgentBuffer.from_store(store, 2, seed=0).sample(20),
        "single agent": buffers.SingleAgentBuffer.from_store(store, "agent_1", seed=0).minibatch(20),
        "n-step": windows.get_batch(20, 3),
        "n-step, recorded": buffers.NStepBuffer.from_store(store, "agent_1", seed=0).get_batch(20, 2),
        "delayed": buffers.DelayedBuffer.from_store(store, "agent_1", 2, seed=0).sample(20),
        "hindsight": buffers.HindsightBuffer.from_store(goals, "agent_0", goal_reward, seed=0).sample_buffer(20),
    }
    for strategy in ("future", "final", "episode"):
        callback = buffers.hindsight_sampler(goal_reward, strategy=strategy, seed=0)
        episodes = buffers.HindsightBuffer(12, 2, 1, 1, 3, callback, True, seed=0)
        episodes.store_transitions([random.random((4, *shape)) for shape in [(4, 2), (4, 1), (3, 1), (3, 1), (3,)]])
        found[f"hindsight, {strategy}"] = episodes.sample_buffer(20)
    return {name: digest(value) for name, value in found.items()}


def of_delayed_environments():
    found = {}
    for mode in ("NextStep", "SameStep"):
        vector = gymnasium.make_vec("FrozenLake-v1", 3, "sync", {"autoreset_mode": mode}, max_episode_steps=5)
        env = mr.delay_observations(vector, 2, history=2)
        seen = [env.reset(seed=0)[0]]
        for step in range(14):
            observations, *_, infos = env.step(np.arange(step, step + 3) % 4)
            seen.append([observations, list(infos.get("final_obs", ()))])
        found[mode] = digest(seen)
    return found


def measure(name):
    return of_samplers(name) if name in STORES else OTHERS[name]()


OTHERS = {"classic buffers": of_classic_buffers, "delayed environments": of_delayed_environments}
CASES = [*STORES, *OTHERS]

if __name__ == "__main__":
    FILE.write_text(json.dumps({name: measure(name) for name in CASES}, indent=1) + "\n")
