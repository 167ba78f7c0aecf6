"""Recording VMAS, which steps many copies as one batch of tensors and resets none by itself: one lane per copy."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from marl_replay.batch import is_tensor, take
from marl_replay.common import whole_number
from marl_replay.schema import Agent, Tree, check_action, convert, map_tree, refusal, simulator_of, to_numpy
from marl_replay.store import Store
from marl_replay.wrappers.base import Holder, Recorder


class _VmasRecorder(Recorder):
    """A copy that has ended goes on moving with the others, but is not recorded until it is reset."""

    def __init__(self, env: Any, store: Store, lane: int, agents: list[Agent]) -> None:
        import torch

        super().__init__(env, store, lane, agents)
        self._simulator = simulator_of(env)
        self._names = [agent.name for agent in self._simulator.agents]
        copies = self._simulator.num_envs
        self._lanes = range(lane, lane + copies)
        self._ages = np.zeros(copies, np.float32)
        """What the simulator's `steps` must be, unless somebody has reset or stepped it past the recorder."""
        self._unseen = np.zeros(copies, bool)
        """The copies that were reset, but whose first observation has not been asked for yet."""
        self._all_go_on = False
        """Whether every lane of the store is a copy's, and is known to be in an episode."""
        schema = store.rings.schema
        self._can_stack = agents == self._names == store.agents and len(schema.groups) == 1
        self._stack = torch.stack
        self._first_agent = schema.numbers[agents[0]]
        self._device = schema.device

    def set_extras(self, extras: Mapping[Any, Any]) -> None:
        """Give the next step's extras, `{agent: {name: [copies, ...]}}`. Those left out are read from its infos."""
        self._extras = self._copy_extras_by_agent(extras, (len(self._lanes),))

    def _by_agent(self, label: str, values: Any) -> dict[Agent, Any]:
        """The recorded agents' parts of a list, or of a dict by name."""
        if not isinstance(values, Mapping):
            if len(values) != len(self._names):
                raise refusal(f"{label} has {len(values)} parts, but the environment has {len(self._names)} agents")
            values = dict(zip(self._names, values, strict=True))
        if missing := self._numbers.keys() - values.keys():
            raise refusal(f"{label} of {missing.pop()!r} is missing")
        return {agent: values[agent] for agent in self._numbers}

    def _is_open(self) -> np.ndarray:
        return self.store.rings.cursors["alive"][self._lanes.start : self._lanes.stop].any(1)

    def _of_copies(self, copies: np.ndarray, *trees: Any) -> tuple[Any, ...]:
        """The `lanes` of a call for the copies of a mask, and the trees as that call needs them."""
        if len(self._lanes) == self.store.lanes:
            return (copies, *trees)
        chosen = np.flatnonzero(copies)
        return self._lane + chosen, *map_tree(lambda leaf: take(self._in_stores_kind(leaf), chosen, 0), trees)

    def _in_stores_kind(self, array: Any) -> Any:
        """A store with a device takes tensors as they are."""
        return array if self._device is not None and is_tensor(array) else to_numpy(array)

    def _begin(self, observations: Any, copies: np.ndarray) -> None:
        lanes, by_agent = self._of_copies(copies, self._by_agent("observation", observations))
        self.store.begin_batch(by_agent, lanes=lanes)
        self._ages[copies] = 0
        self._unseen[copies] = False
        has_all_lanes = len(self._lanes) == self.store.lanes
        self._all_go_on = bool(has_all_lanes and self._is_open().all() and not self._unseen.any())

    def _begin_unseen(self) -> None:
        if self._unseen.any():
            (observations,) = self._simulator.get_from_scenario(True, False, False, False)
            self._begin(observations, self._unseen.copy())

    def _for_store(self, label: str, values: Any) -> Tree:
        """One new array `[copies, agents, ...]` if that can be, which is much faster to store. Otherwise a dict."""
        parts = values if type(values) is list and self._can_stack else list(self._by_agent(label, values).values())
        if self._can_stack and len(parts) == len(self._names):
            with contextlib.suppress(TypeError, RuntimeError):  # They are no tensors, or differ in shape.
                return self._in_stores_kind(self._stack(parts, 1))
        return self._by_agent(label, values)

    def _copy_actions(self, actions: Any) -> Tree:
        """VMAS changes its input in place. It also needs proper actions for the copies that have ended."""
        stacked = self._for_store("action", actions)
        if type(stacked) is not dict:
            with contextlib.suppress(ValueError):  # The loop below finds whose it is.
                return self._checked_action(self._names[0], stacked, (len(self._lanes), len(self._names)))
        by_agent = self._by_agent("action", actions).items()
        return {agent: copy.deepcopy(self._checked_action(agent, own, (len(self._lanes),))) for agent, own in by_agent}

    def _checked_action(self, agent: Agent, action: Any, lead: tuple[int, ...]) -> Tree:
        spec = self._action_specs[agent]
        arrays = convert(spec, action, "action", (agent,), lead)
        check_action(spec, arrays, agent)
        return spec.build(arrays)

    def step(self, actions: Any) -> Any:
        self._check_ready()
        return self._attempt(self._step, actions, self._copy_actions(actions))

    def _step(self, actions: Any, moves: Tree) -> Any:
        if not self._all_go_on:
            self._begin_unseen()
        if to_numpy(self._simulator.steps).tobytes() != self._ages.tobytes():
            raise refusal("VMAS was reset or stepped past the recorder, which would join episodes. Call the recorder's")
        observations, rewards, terminations, truncations, infos = result = self.env.step(actions)
        self._ages += 1
        flags = [self._in_stores_kind(terminations), self._in_stores_kind(truncations)]
        arrays = [moves, self._for_store("observation", observations), self._for_store("reward", rewards), *flags]
        extras = self._all_extras(infos) if self._extra_specs else None
        if self._all_go_on:
            self.store.add_batch(*arrays, extras=extras)
        else:
            lanes, *arrays, extras = self._of_copies(self._is_open(), *arrays, extras or {})
            self.store.add_batch(*arrays, extras=extras, lanes=lanes)
        if self._all_go_on:  # All agents of a copy end together.
            self._all_go_on = bool(self.store.rings.cursors["alive"][:, self._first_agent].all())
        return result

    def _all_extras(self, infos: Any) -> dict[Agent, dict[str, Tree]]:
        extras = {}
        for agent, info in self._by_agent("infos", infos).items():
            known = {**info, **self._extras.get(agent, {})}
            if missing := self._extra_specs.keys() - known.keys():
                raise refusal(f"extra {missing.pop()!r} of {agent!r} is in neither set_extras nor the infos")
            extras[agent] = {name: known[name] for name in self._extra_specs}
        return extras


class _Proxy(Holder):
    """VMAS has no wrapper class of its own kind. All that a subclass does not define is the environment's."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


class VmasRecorder(_VmasRecorder, _Proxy):
    """A new VMAS environment has been reset already, so it may be stepped at once."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self._simulator.steps.any():
            self._unseen[:] = True
            self._blocked = None

    def reset(
        self,
        seed: int | None = None,
        return_observations: bool = True,
        return_info: bool = False,
        return_dones: bool = False,
    ) -> Any:
        wanted = (return_observations, return_info, return_dones)
        return self._attempt(self._reset, slice(None), lambda: self.env.reset(seed, *wanted), wanted)

    def reset_at(
        self, index: int, return_observations: bool = True, return_info: bool = False, return_dones: bool = False
    ) -> Any:
        """Without `return_observations`, they are fetched once, when no copy that has ended is left to reset."""
        self._check_ready()
        number = whole_number("index", to_numpy(index).item(), 0)
        if number >= len(self._lanes):
            raise ValueError(f"index must be below {len(self._lanes)}, the number of copies, but is {number}.")
        wanted = (return_observations, return_info, return_dones)
        extras = self._extras
        result = self._attempt(self._reset, number, lambda: self.env.reset_at(index, *wanted), wanted)
        self._extras = extras
        return result

    def _reset(self, copies: int | slice, reset: Any, wanted: tuple[bool, bool, bool]) -> Any:
        result = reset()
        self._unseen[copies] = True
        self._all_go_on = False
        has_observations, *has_more = wanted
        if has_observations:
            self._begin(result[0] if any(has_more) else result, self._unseen.copy())
        elif (self._unseen | self._is_open()).all():
            self._begin_unseen()
        return result


class VmasVectorRecorder(_VmasRecorder, gymnasium.Wrapper):
    """For the `gymnasium_vec` wrapper, which is a `gymnasium.Env` and resets all copies at once."""

    @property
    def single_observation_space(self) -> Any:
        return self.env.get_wrapper_attr("single_observation_space")

    @property
    def single_action_space(self) -> Any:
        return self.env.get_wrapper_attr("single_action_space")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        observations, _ = result = self.env.reset(seed=seed, options=options)
        self._begin(observations, np.ones(len(self._lanes), bool))
        return result
