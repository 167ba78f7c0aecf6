"""What all recorders share: checked copies of actions and extras, the state, and what a failed step means."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from marl_replay.common import names_in_words
from marl_replay.schema import (
    EVERYONE,
    Agent,
    Copier,
    SpaceSpec,
    Tree,
    as_flag,
    by_agent,
    check_action,
    convert,
    copied,
    flags_by_agent,
    has_parts_for_agents,
    refusal,
    to_numpy,
)
from marl_replay.store import Store

WHOLE = (int, np.int64)
_BOOLS = frozenset([bool, np.bool_])
FAILED = "The last step or reset was refused or interrupted, which ended the episode. Call reset."


def cannot_be_copied() -> TypeError:
    return TypeError(
        "A recorder cannot be pickled or copied: the copy would fill a store that nobody reads. "
        "Record the vector environment instead: mr.record(concat_vec_envs_v1(...), capacity=...)."
    )


def from_reset(result: Any) -> Any:
    return _returned(result, "reset", ("observation", "info"))


def from_step(result: Any) -> Any:
    if type(result) is tuple and len(result) == 5:  # This runs at every step.
        return result
    return _returned(result, "step", ("observation", "reward", "terminated", "truncated", "info"))


def _returned(result: Any, method: str, parts: tuple[str, ...]) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(parts):
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise refusal(f"The environment's {method}() must return ({', '.join(parts)}), but returned {found}")
    return result


class Holder:
    """In place of a wrapper class, for a recorder that has none."""

    def __init__(self, env: Any) -> None:
        self.env = env


class Recorder:
    """What `record` adds to a wrapper of the environment's own kind. A recorder cannot be pickled or copied.

    Attributes:
        store (Store): where it writes.
    """

    env: Any
    _device: str | None = None
    """The store's, if this recorder hands it tensors."""

    def __init__(self, env: Any, store: Store, lane: int, agents: list[Agent]) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self.store = store
        self._lane = lane
        self._lanes = range(lane, lane + 1)
        schema = store.rings.schema
        self._numbers = {agent: schema.numbers[agent] for agent in agents}
        self._action_specs = {agent: schema.specs["action"][number] for agent, number in self._numbers.items()}
        self._copiers: dict[SpaceSpec, Copier] = {}
        self._choices = {
            agent: (int(space.start), int(space.start) + int(space.n)) if isinstance(space, spaces.Discrete) else (0, 0)
            for agent, space in store.action_spaces.items()
        }
        self._state_spec = schema.specs["state"][0]
        self._extra_specs = {name: SpaceSpec(space) for name, space in store.extra_spaces.items()}
        self._extras: dict[Any, Any] = {}
        self._warned: set[str] = set()
        self._blocked: str | None = "Call reset before step: the recorder has not seen this episode begin."

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise cannot_be_copied()

    def set_extras(self, extras: Mapping[Any, Any]) -> None:
        """Give the next step's extras, `{agent: {name: value}}`. Those left out are read from its infos.

        Values are checked and copied now, and count for one step. The form depends on the environment:

        - PettingZoo: as above.
        - Gymnasium, with one agent: also `{name: value}`.
        - A vector environment of Gymnasium or SuperSuit: `{name: array}`, in the order of the actions.
        - VMAS, or a vector of Tuples of agents: `{agent: {name: [copies, ...]}}`.

        Raises:
            ValueError: a name is not among the store's `extras`, or a value does not fit its space.

        Examples:
            >>> from marl_replay.envs import Counting
            >>> env = mr.record(Counting(agents=1), 100, extras={"log_prob": spaces.Box(-np.inf, 0, ())})
            >>> observations, infos = env.reset()
            >>> env.set_extras({"agent_0": {"log_prob": -1.5}})
            >>> _ = env.step({"agent_0": 0})
            >>> mr.AgentSampler(env.store).all().extras["log_prob"].tolist()
            [-1.5]
        """
        self._extras = self._copy_extras_by_agent(extras)

    def _copy_extras_by_agent(self, extras: Mapping[Any, Any], lead: tuple[int, ...] = ()) -> dict[Agent, Any]:
        copies = {}
        for agent, values in by_agent("extras", extras).items():
            if agent not in self._numbers:
                raise refusal(f"extras name {agent!r}, but the agents are {names_in_words(self._numbers)}")
            copies[agent] = self._copy_extras(values, (agent,), lead)
        return copies

    def _copy_extras(self, values: Any, who: tuple[Agent, ...], lead: tuple[int, ...] = ()) -> dict[str, Tree]:
        if not isinstance(values, Mapping) or values.keys() - self._extra_specs.keys():
            given = list(values) if isinstance(values, Mapping) else type(values).__name__
            raise refusal(f"extras of {names_in_words(who)} are {given}, but declared are {list(self._extra_specs)}")
        return {
            name: copied(self._extra_specs[name], values[name], f"extra {name!r}", who, lead, self._device)
            for name in values
        }

    def _copy_action(self, agent: Agent, action: Any) -> Tree:
        """Checked and copied before the step: the environment may change it, and cannot take a step back."""
        if type(action) in WHOLE and self._choices[agent][0] <= action < self._choices[agent][1]:
            return action
        if action is None:
            raise refusal(f"action of {agent!r} is missing, though the agent is alive")
        spec = self._action_specs[agent]
        copier = self._copiers.get(spec)
        if copier is None:
            copier = self._copiers[spec] = Copier(spec, [leaf.limits() for leaf in spec.leaves])
        if copier.takes(action):
            return spec.build([array[0, ...].copy() for array in copier.arrays])
        arrays = [array.copy() for array in convert(spec, action, "action", (agent,))]
        check_action(spec, arrays, agent)
        return spec.build(arrays)

    def _state(self, all_terminated: bool = False) -> Tree:
        """A copy of `state()`. Holding the environment's own array can lock its screen."""
        spec = self._state_spec
        if spec is None:
            return None
        try:
            state = self.env.state()
        except Exception:
            if not all_terminated:  # Otherwise nothing bootstraps from it, and some environments have none.
                raise
            return spec.build(spec.blank())
        return copied(spec, state, "state", ())

    def _living(self, lane: int) -> list[Agent]:
        """The recorded agents that are alive in the store."""
        alive = self.store.rings.alive(lane)
        return [agent for agent, number in self._numbers.items() if alive[number]]

    def _flagged(self, label: str, flags: Any, among: Iterable[Agent] | None = None) -> set[Agent]:
        """The recorded agents that a dict of flags names. `label` is "termination" or "truncation"."""
        if type(flags) is dict and _BOOLS.issuperset(map(type, flags.values())) and EVERYONE not in flags:
            return set(filter(flags.get, self._numbers if among is None else among))
        flags = flags_by_agent(f"{label}s", flags, self._numbers)
        return {
            agent for agent in (self._numbers if among is None else among) if as_flag(flags.get(agent), label, agent)
        }

    def _refuse_unnamed_agents(self, scalars: Any, lead: int) -> None:
        """For one agent's rewards and flags, which have `lead` axes unless its Tuple spaces are several agents'."""
        ((agent, spec),) = self._action_specs.items()
        if spec.is_leaf or not has_parts_for_agents(self.store.rings.schema.observation_spaces[agent], spec.space):
            return
        agents = len(spec.space)
        if any(to_numpy(values).shape[lead:] == (agents,) for values in scalars):
            raise refusal(
                f"This environment has Tuple spaces and a reward or flag for each of {agents} agents. Name them: "
                f"mr.record(env, ..., agents={[f'agent_{i}' for i in range(agents)]}), or --agents on the command line"
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def _check_ready(self) -> None:
        if self._blocked:
            raise RuntimeError(self._blocked)

    def _attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run a reset or a step of the environment, with the storing of its result."""
        self._blocked = FAILED
        try:
            result = work(*arguments)
        except BaseException:
            self._abandon()
            raise
        self._blocked = None
        self._extras = {}
        return result

    def _abandon(self) -> None:
        """After a failure, the environment may have moved on without the store.

        So the stored episodes end here, and the recorder takes no step until the next reset.
        """
        self._blocked = FAILED
        if not self.store.rings.backend.refusal:
            for lane in self._lanes:
                self.store.end(lane=lane)
