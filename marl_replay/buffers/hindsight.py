"""The episode buffer of hindsight experience replay."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from marl_replay.buffers.common import Adapter, check_finite, draw_seed
from marl_replay.common import cached_property, whole_number
from marl_replay.errors import NotEnoughData
from marl_replay.rings import zeros
from marl_replay.sampling import (
    AgentSampler,
    GoalFunction,
    Hindsight,
    ask,
    choose_goals_of_arrays,
    count_episodes,
    parts_of,
)
from marl_replay.schema import ONLY_AGENT, Agent, SpaceSpec, array_space, convert, map_tree
from marl_replay.store import Store, add_episodes

Arrays = dict[str, np.ndarray]
Strategy = Literal["future", "final", "episode"]


class _Sizes(NamedTuple):
    maxsize: int
    horizon: int | None
    state: int
    action: int
    goal: int


class HindsightBuffer(Adapter):
    """`max_size // timestamps` episodes of `timestamps` steps, as float64, one to a lane. Safe across threads.

    Args:
        nS: the size of an observation.
        nA: the size of an action.
        nG: the size of a goal.
        sampler: `sampler(episodes, batch_size)` draws from the episodes. `hindsight_sampler` makes one.
        per: keep a priority for each step.
        seed: without it, one is drawn from NumPy's global generator.

    Attributes:
        store (Store): what holds the steps.
        size (int): the episodes that fit. For a recording, its capacity in rows.

    Examples:
        >>> from marl_replay.buffers import HindsightBuffer, hindsight_sampler
        >>> sampler = hindsight_sampler(lambda achieved, goal, _: 1.0 * (achieved == goal), ratio=1)
        >>> memory = HindsightBuffer(100, nS=1, nA=1, nG=1, timestamps=1, sampler=sampler, per=False)
        >>> seen = [[[0], [1]]]  # One episode, whose only step reaches 1. Its goal was 8.
        >>> memory.store_transitions([seen, seen, [[[8]]], [[[0.5]]]])
        >>> batch = memory.sample_buffer(1)
        >>> batch["goal"].tolist(), batch["reward"].tolist()
        ([[1.0]], [[1.0]])
    """

    _sampler: AgentSampler

    def __init__(
        self,
        max_size: float,
        nS: int,
        nA: int,
        nG: int,
        timestamps: int,
        sampler: Callable[[Arrays, int], Any],
        per: bool,
        *,
        seed: int | None = None,
    ) -> None:
        self.timestamps = steps = whole_number("timestamps", timestamps, 1)
        self.size = whole_number("max_size", max_size, steps) // steps
        self.sampler = sampler
        self.per = bool(per)
        self._filled = 0
        state, action, goal = (whole_number(name, n, 0) for name, n in (("nS", nS), ("nA", nA), ("nG", nG)))
        self._sizes = _Sizes(int(max_size), steps, state, action, goal)
        self._shapes = {"observation": (steps + 1, state), "achieved_goal": (steps + 1, goal)}
        self._shapes.update(goal=(steps, goal), actions=(steps, action))
        space = {name: array_space(shape[1:], np.float64) for name, shape in self._shapes.items()}
        seen = spaces.Dict(
            observation=space["observation"], achieved_goal=space["achieved_goal"], desired_goal=space["goal"]
        )
        self.store = Store({ONLY_AGENT: seen}, {ONLY_AGENT: space["actions"]}, self.size * (steps + 1), lanes=self.size)
        shapes = {**self._shapes, "priority": (steps,)} if per else self._shapes
        self._specs = {name: SpaceSpec(array_space(shape, np.float64)) for name, shape in shapes.items()}
        self._priority = zeros((self.size, steps), np.float64) if per else None
        self._random = np.random.default_rng(draw_seed(seed))

    @classmethod
    def from_store(
        cls,
        store: Store,
        agent: Agent | None,
        reward_fn: GoalFunction,
        *,
        strategy: Strategy = "future",
        ratio: float = 0.8,
        seed: int | None = None,
    ) -> Self:
        """Relabel one agent's recording, whose episodes may have any length. The options are those of `mr.Hindsight`.

        Examples:
            >>> from marl_replay.buffers import HindsightBuffer
            >>> obs = {"achieved_goal": np.float32([[0]]), "desired_goal": np.float32([[8]])}
            >>> next_obs = obs | {"achieved_goal": np.float32([[1]])}
            >>> store = mr.Store.from_arrays(obs, [[0.5]], [0], [True], next_obs=next_obs)
            >>> reward = lambda achieved, goal, _: 1.0 * (achieved == goal).all(-1)
            >>> HindsightBuffer.from_store(store, None, reward, ratio=1).sample_buffer(1)["goal"].tolist()
            [[1.0]]
        """
        buffer: Self = cls._reading(store)
        hindsight = Hindsight(reward_fn, strategy=strategy, ratio=ratio)
        buffer._sampler = AgentSampler(store, agent, hindsight=hindsight, seed=draw_seed(seed))
        buffer.size = store.capacity
        buffer.per = False
        (name,) = buffer._sampler.agents
        seen: Any = store.observation_spaces[name]
        state = seen["observation" if "observation" in seen.spaces else "achieved_goal"]
        sizes = map(spaces.flatdim, (state, store.action_spaces[name], seen["desired_goal"]))
        buffer._sizes = _Sizes(store.capacity, None, *sizes)
        return buffer

    @property
    def maxsize(self) -> int:
        """`max_size`. For a recording, its capacity."""
        return self._sizes.maxsize

    @property
    def horizon(self) -> int | None:
        """`timestamps`. It is None for a recording, whose episodes may have any length."""
        return self._sizes.horizon

    @property
    def nS(self) -> int:
        """The size of an observation."""
        return self._sizes.state

    @property
    def nA(self) -> int:
        """The size of an action."""
        return self._sizes.action

    @property
    def nG(self) -> int:
        """The size of a goal."""
        return self._sizes.goal

    @property
    def counter(self) -> int:
        """The episodes held."""
        if self._own:
            return self._filled
        drawable = parts_of(self._sampler).drawable
        return int(drawable.reader.attempt(lambda: count_episodes(drawable))[0])

    @property
    def buffer(self) -> Arrays:
        """Views of all `size` episodes, filled or not. Only `priority` can be written."""
        self._check_own()
        return {name: view if name == "priority" else view[:] for name, view in self._views.items()}

    @cached_property
    def _views(self) -> Arrays:
        obs = self.store.obs
        parts = (obs["observation"], obs["achieved_goal"], obs["desired_goal"], self.store.action)
        views = {
            name: part[0].reshape(self.size, self.timestamps + 1, shape[1])[:, : shape[0]]
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        return views if self._priority is None else {**views, "priority": self._priority}

    def store_transitions(self, transition: Any) -> None:
        """Add `(observation, achieved_goal, goal, actions)`, and priorities with `per`, each `[E, time, ...]`.

        `time` is `timestamps + 1` for the first two, and `timestamps` for the rest. In a full buffer, they replace
        episodes at random.
        """
        self._check_own()
        if len(transition) != len(self._specs):
            raise ValueError(f"transition must be ({', '.join(self._specs)}), but has {len(transition)} parts.")
        count = len(transition[0])
        if count > self.size:
            raise ValueError(f"{count} episodes do not fit a buffer of {self.size}. Nothing was stored.")
        pairs = zip(self._specs.items(), transition, strict=True)
        seen, achieved, goal, actions, *priority = [
            convert(spec, part, name, (), (count,))[0] for (name, spec), part in pairs
        ]
        check_finite(actions=actions)
        if priority:
            check_finite(priority=priority[0])
        goals = np.concatenate([goal, goal[:, -1:]], 1)
        observations = {"observation": seen, "achieved_goal": achieved, "desired_goal": goals}

        with self.store.rings.adapter_lock:
            fresh = min(count, self.size - self._filled)
            lanes = self._random.choice(self._filled, count - fresh, replace=False)
            if fresh:
                lanes = np.concatenate([np.arange(self._filled, self._filled + fresh), lanes])
            add_episodes(self.store, lanes, observations, actions)
            if self._priority is not None:
                self._priority[lanes] = priority[0]
            self._filled += fresh

    def sample_buffer(self, batch_size: int) -> Any:
        """What `sampler(episodes, batch_size)` returns. From a recording, a dict of relabelled float64 `[B, ...]`.

        `episodes` has the held part of `buffer`, and also "observation_next" and "achieved_goal_next".

        Raises:
            NotEnoughData: there is nothing to draw.
        """
        if not self._own:
            return self._relabelled(batch_size)
        with self.store.rings.adapter_lock:  # Held while the callback runs, so that no episode changes under it.
            if not self.counter:
                raise NotEnoughData("The buffer holds no episode yet.")
            episodes = {name: view[: self.counter] for name, view in self._views.items()}
            for name in ("observation", "achieved_goal"):
                episodes[f"{name}_next"] = episodes[name][:, 1:]
            return self.sampler(episodes, batch_size)

    def _relabelled(self, batch_size: int) -> Arrays:
        batch = self._sampler.sample(batch_size)
        continuous = isinstance(self.store.action_spaces[batch.agents[0]], spaces.Box)
        drawn = {
            "goal": batch.obs["desired_goal"],
            "actions": batch.action if continuous else batch.vector("action"),
            "reward": batch.reward[:, None],
        }
        for suffix, obs in (("", batch.obs), ("_next", batch.next_obs)):
            drawn[f"observation{suffix}"] = obs.get("observation", obs["achieved_goal"])
            drawn[f"achieved_goal{suffix}"] = obs["achieved_goal"]
        return map_tree(lambda array: array.astype(np.float64), drawn)


def hindsight_sampler(
    reward_fn: GoalFunction, *, strategy: Strategy = "future", ratio: float = 0.8, seed: int | None = None
) -> Callable[[Arrays, int], Arrays]:
    """A callback for `HindsightBuffer`: every key at `[episode, t]`, with `goal` relabelled, and `reward` `[B, 1]`.

    If the episodes have a `priority`, steps are drawn in proportion to it.

    Args:
        reward_fn: `(achieved_goal, goal, None) -> [N]` or `[N, 1]`.
        strategy: as for `mr.Hindsight`.
        ratio: as for `mr.Hindsight`.
        seed: without it, one is drawn from NumPy's global generator.

    Examples:
        >>> from marl_replay.buffers import hindsight_sampler
        >>> sample = hindsight_sampler(lambda achieved, goal, _: 1.0 * (achieved == goal), ratio=1)
        >>> achieved = np.array([[[0], [1]]])  # One episode, whose only step reaches 1.
        >>> episodes = {"achieved_goal": achieved, "achieved_goal_next": achieved[:, 1:]}
        >>> episodes.update(goal=np.array([[[8]]]), actions=np.zeros((1, 1, 1)))
        >>> sample(episodes, 2)["goal"].tolist()
        [[1], [1]]
    """

    def flat_reward(achieved_goal: np.ndarray, goal: np.ndarray, extras: None) -> np.ndarray:
        """This interface also takes rewards of shape `[N, 1]`."""
        reward = np.asarray(reward_fn(achieved_goal, goal, extras))
        return reward[:, 0] if reward.shape[1:] == (1,) else reward

    checked = Hindsight(reward_fn, strategy=strategy, ratio=ratio)
    hindsight = dataclasses.replace(checked, reward_fn=flat_reward)
    random = np.random.default_rng(draw_seed(seed))

    def sample(buffer_batch: Arrays, batchsize: int) -> Arrays:
        size = whole_number("batchsize", batchsize, 1)
        episodes, steps = buffer_batch["actions"].shape[:2]
        weights = buffer_batch.get("priority")
        chances = weights.ravel() / weights.sum() if weights is not None and weights.any() else None
        episode, t = np.divmod(random.choice(episodes * steps, size, p=chances), steps)
        drawn = {name: array[episode, t] for name, array in buffer_batch.items()}
        relabeled, goal_times = choose_goals_of_arrays(hindsight, random, t, steps)
        drawn["goal"] = np.where(relabeled[:, None], buffer_batch["achieved_goal"][episode, goal_times], drawn["goal"])
        reward = ask(hindsight, "reward_fn", size, drawn["achieved_goal_next"], drawn["goal"], None)
        return {**drawn, "reward": reward[:, None]}

    return sample
