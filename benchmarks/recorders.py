"""The turn-based and vector recorders, beside the glue that puts the same steps into a peer's buffer.

Each contender steps an environment of its own. The time of the bare environment's loop is taken off all of them.
"""

import cpprb
import numpy as np
import pettingzoo
import stable_baselines3.common.buffers as sb3
from gymnasium import spaces

import marl_replay as mr
from benchmarks.environments import ACTIONS, CHOICES, EPISODE, NAMES, SEEN, Copies, Teams, Turns
from benchmarks.timing import OURS, against_peers, race

ROWS = 48_000
COPIES = 64
_BARE = "no recording"
_MASKS = spaces.Box(0, 1, (ACTIONS,), np.int8)


class StableBaselines:
    name = "SB3"

    def __init__(self, seen, actions, entries: int, rows: int):
        kind = sb3.DictReplayBuffer if isinstance(seen, spaces.Dict) else sb3.ReplayBuffer
        self.buffer = kind(rows * entries, seen, actions, "cpu", entries, handle_timeout_termination=False)

    def add(self, obs, next_obs, action, reward, terminated):
        self.buffer.add(obs, next_obs, action, reward, terminated, ())

    def steps(self):
        buffer = self.buffer
        stored = (buffer.observations, buffer.next_observations)
        return [(own["observation"] if isinstance(own, dict) else own)[: buffer.size()] for own in stored]


class Cpprb:
    name = "cpprb"

    def __init__(self, seen, actions, entries: int, rows: int):
        self.is_dict = isinstance(seen, spaces.Dict)
        parts = seen.items() if self.is_dict else [("observation", seen)]
        form = {
            f"{when}{key}": {"shape": part.shape, "dtype": part.dtype} for key, part in parts for when in ("", "next_")
        }
        self.buffer = cpprb.ReplayBuffer(
            rows * entries, {**form, "action": {"dtype": np.int64}, "reward": {}, "done": {}}
        )

    def add(self, obs, next_obs, action, reward, terminated):
        if self.is_dict:
            seen = {**obs, "next_observation": next_obs["observation"], "next_action_mask": next_obs["action_mask"]}
        else:
            seen = {"observation": obs, "next_observation": next_obs}
        self.buffer.add(**seen, action=action, reward=reward, done=terminated)

    def steps(self):
        stored = self.buffer.get_all_transitions()
        return stored["observation"], stored["next_observation"]


def _beyond_the_environment(work: str, contenders: dict, calls_to_fill: int, steps_per_call: int = 1):
    for contender in contenders.values():
        for _ in range(calls_to_fill):
            contender()
    times = race(contenders, rounds=41, seconds=0.02)
    bare = times.pop(_BARE)
    return against_peers(
        work, {}, 1, times={name: (time - bare) / steps_per_call for name, time in times.items()}, aim=2
    )


def _turn_based(work: str, make, choose):
    """Each call plays an episode. A peer has a buffer for each agent."""

    def episode(env):
        env.reset()
        turns = 0
        for _ in env.agent_iter():
            observation, _, terminated, truncated, _ = env.last()
            env.step(None if terminated or truncated else choose(observation))
            turns += 1
        return turns

    def glued(env, buffers):
        env.reset()
        moves = {}
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if agent in moves:
                before, action = moves[agent]
                buffers[agent].add(before, observation, np.array(action), reward, terminated)
            action = None if terminated or truncated else choose(observation)
            moves[agent] = observation, action
            env.step(action)

    bare = make()
    turns = episode(bare)
    recorded = mr.record(make(), capacity=ROWS // 10)
    contenders = {_BARE: lambda: episode(bare), OURS: lambda: episode(recorded)}
    first = bare.possible_agents[0]
    stored = []
    for kind in (StableBaselines, Cpprb):
        forms = (bare.observation_space(first), bare.action_space(first), 1, ROWS // 10)
        buffers = {agent: kind(*forms) for agent in bare.possible_agents}
        contenders[kind.name] = lambda env=make(), buffers=buffers: glued(env, buffers)  # noqa: B008
        contenders[kind.name]()
        stored.append(buffers[first].steps())
    episode(recorded)
    ours = mr.AgentSampler(recorded.store, first).all()
    for obs, next_obs in stored:
        assert np.array_equal(obs.ravel(), ours.obs["observation"].ravel())
        assert np.array_equal(next_obs.ravel(), ours.next_obs["observation"].ravel())
    return _beyond_the_environment(work, contenders, len(bare.possible_agents) * ROWS // 10 // turns, turns)


def _glued_vector(env, buffer, actions, has_masks: bool):
    """It puts the final observations in place of the first ones."""

    def masks_in(infos):
        return np.array([info["action_mask"] for info in infos]) if type(infos) is list else infos["action_mask"]

    obs, infos = env.reset()
    last = [{"observation": obs, "action_mask": masks_in(infos)} if has_masks else obs]

    def work():
        obs, rewards, terminations, truncations, infos = env.step(actions)
        final = obs
        ended = (terminations | truncations).nonzero()[0].tolist()
        if ended:
            final = obs.copy()
            for entry in ended:
                final[entry] = (
                    infos[entry]["terminal_observation"] if type(infos) is list else infos["final_obs"][entry]
                )
        if has_masks:
            masks = masks_in(infos)
            obs = {"observation": obs, "action_mask": masks}
            final = {"observation": final, "action_mask": masks}
        buffer.add(last[0], final, actions, rewards, terminations)
        last[0] = obs

    return work


def _vector(work: str, kind, has_masks: bool):
    bare = kind(COPIES, has_masks)
    recorded = mr.record(kind(COPIES, has_masks), capacity=ROWS, agents=NAMES if kind is Teams else None)
    actions = np.ones(bare.num_envs, np.int64)
    bare.reset()
    recorded.reset()
    seen = spaces.Dict(observation=SEEN, action_mask=_MASKS) if has_masks else SEEN
    buffers = [peer(seen, CHOICES, bare.num_envs, ROWS // COPIES) for peer in (StableBaselines, Cpprb)]
    contenders = {_BARE: lambda: bare.step(actions), OURS: lambda: recorded.step(actions)}
    contenders |= {own.name: _glued_vector(kind(COPIES, has_masks), own, actions, has_masks) for own in buffers}
    row = _beyond_the_environment(work, contenders, ROWS // COPIES)
    ours = mr.JointSampler(recorded.store).all()
    for obs, next_obs in [(ours.obs, ours.next_obs), *(buffer.steps() for buffer in buffers)]:
        assert (next_obs == obs + 1).all() and next_obs.max() == EPISODE
    return row


def recorders():
    yield _turn_based("Recording a turn of 6 agents, with masks", Turns, lambda _: 1)
    yield _turn_based(
        "Recording a turn of `connect_four`",
        lambda: pettingzoo.make("aec", "classic/connect_four-v3"),
        lambda observation: int(observation["action_mask"].argmax()),
    )
    for kind, label in ((Copies, "Gymnasium's 64 copies"), (Teams, "SuperSuit's 64 copies of 6 agents")):
        for has_masks in (False, True):
            yield _vector(f"Recording {label}{', with masks' * has_masks}", kind, has_masks)
