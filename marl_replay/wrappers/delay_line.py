"""What a delayed agent sees. A tiny store and a sampler work it out, so it is exactly what a learner samples."""

import numpy as np
from gymnasium import spaces

from marl_replay.batch import flatten
from marl_replay.sampling import AgentSampler, Options, delay_of
from marl_replay.schema import Agent, SpaceSpec, Tree, array_space, convert, split_mask, standard_space
from marl_replay.store import Store, amend


class DelayLine:
    """One agent's recent observations and actions, in each of some copies of an environment.

    It takes and keeps them flattened, `[copies, size]`. `chosen` is a bool mask of the copies to change, or None.
    """

    def __init__(
        self,
        agent: Agent,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        options: Options,
        copies: int = 1,
    ) -> None:
        self._agent = agent
        observation_space = standard_space(observation_space, f"The observation space of {agent!r}")
        action_space = standard_space(action_space, f"The action space of {agent!r}")
        self._specs = {"observation": SpaceSpec(observation_space), "action": SpaceSpec(action_space)}
        delay = delay_of(options, agent)
        history = options["history"] or 1
        observation_size = spaces.flatdim(observation_space)
        action_size = spaces.flatdim(action_space)
        self.space = spaces.Box(-np.inf, np.inf, (history * observation_size + delay * action_size,), np.float32)
        self._store = Store(
            {agent: array_space((observation_size,), np.float32)},
            {agent: array_space((action_size,), np.float32)},
            capacity=copies * (history + delay + 1),
            lanes=copies,
            turn_based=True,
        )
        self._sampler = AgentSampler(self._store, history=history, delay=delay, padding=options["padding"])

    def flat(self, label: str, value: Tree, lead: tuple[int, ...] = ()) -> np.ndarray:
        """An "observation" or an "action" as `[copies, size]`, by way of its space's dtype, as a store holds it."""
        spec = self._specs[label]
        if label == "observation":
            value = spec.build(spec.blank(lead)) if value is None else split_mask(spec.space, value)[0]
        flat = flatten(spec.space, spec.build(convert(spec, value, label, (self._agent,), lead)), lead)
        return flat if lead else flat[None]

    def begin(self, observations: np.ndarray, chosen: np.ndarray | None = None) -> None:
        lanes = None if chosen is None else np.flatnonzero(chosen)
        self._store.begin_batch(_of_lanes(observations, lanes), lanes=lanes)

    def step(self, actions: np.ndarray, observations: np.ndarray, chosen: np.ndarray | None = None) -> None:
        lanes = None if chosen is None else np.flatnonzero(chosen)
        actions = _of_lanes(actions, lanes)
        never = np.zeros((len(actions), 1), bool)
        self._store.add_batch(actions, _of_lanes(observations, lanes), np.zeros(never.shape), never, never, lanes=lanes)

    def replace_newest(self, observations: np.ndarray) -> None:
        """For a line with one copy."""
        amend(self._store, self._agent, observations[0], info=None, state=None, lane=0)

    def vectors(self) -> np.ndarray:
        """`[copies, *space.shape]`."""
        return self._sampler.latest(lane=None).augmented_obs

    def advance(self, action: np.ndarray | None, observation: Tree) -> np.ndarray:
        """For a line with one copy: its vector after this flat action, or without one at a life's start."""
        if action is None:
            self.begin(self.flat("observation", observation))
        else:
            self.step(action, self.flat("observation", observation))
        return self.vectors()[0]


def _of_lanes(values: np.ndarray, lanes: np.ndarray | None) -> np.ndarray:
    """`[lanes, 1 agent, size]`."""
    return values[:, None] if lanes is None else values[lanes, None]
