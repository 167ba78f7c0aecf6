"""Recording Gymnasium environments whose Tuple spaces have a part for each agent."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from marl_replay.common import names_in_words
from marl_replay.schema import (
    MASK,
    Agent,
    DoesNotFit,
    Tree,
    convert,
    has_size_of_one_mask,
    map_tree,
    refusal,
    to_numpy,
)
from marl_replay.store import Step, add_to_lanes
from marl_replay.wrappers import vector_api
from marl_replay.wrappers.base import Recorder, from_reset, from_step


class _TupleRecorder(Recorder):
    """Turns what one copy takes and returns into dicts by agent."""

    def _parts(self, label: str, value: Any) -> dict[Agent, Any]:
        if _length(value) != len(self._numbers):
            found = f"is a {type(value).__name__}" if _length(value) is None else f"has {len(value)}"
            raise refusal(f"{label} needs a part for each of {names_in_words(self._numbers)}, but {found}")
        return dict(zip(self._numbers, value, strict=True))

    def _own_or_everyones(self, label: str, value: Any) -> dict[Agent, Any]:
        return dict.fromkeys(self._numbers, value) if _length(value) in (None, 1) else self._parts(label, value)

    def _infos(self, info: Any) -> dict[Agent, Any]:
        """Each agent's mask and extras. A value with a part for each agent is split, and any other is everyone's."""
        if not isinstance(info, Mapping):
            return self._parts("info", info)
        infos: dict[Agent, Any] = {agent: {} for agent in self._numbers}
        for key in info.keys() & {MASK, *self._extra_specs}:
            value = info[key]
            is_split = _length(value) == len(infos) and not self._is_one_value(key, value)
            for position, own in enumerate(infos.values()):
                own[key] = value[position] if is_split else value
        return infos

    def _is_one_value(self, key: str, value: Any) -> bool:
        """Whether a sequence is one agent's mask or extra."""
        if key not in self._extra_specs:
            is_complete = all(part is not None for part in value)
            is_flat = _length(value[0]) is None and not isinstance(value[0], Mapping)
            fits_each = all(has_size_of_one_mask(value, spec.space) for spec in self._action_specs.values())
            return is_complete and (is_flat or fits_each)
        try:
            self._extra_specs[key].convert(value)
        except DoesNotFit:
            return False
        return True

    def _as_step(self, moves: dict[Agent, Tree], observation: Any, scalars: Any, info: Any, extras: Any) -> Step:
        """`scalars` are the reward and the two flags."""
        rewards, terminations, truncations = map(self._own_or_everyones, ("reward", "terminated", "truncated"), scalars)
        observations = self._parts("observation", observation)
        return Step(moves, observations, rewards, terminations, truncations, self._infos(info), extras)

    def _is_over(self, step: Step) -> bool:
        flagged = self._flagged("termination", step.terminations) | self._flagged("truncation", step.truncations)
        return len(flagged) == len(self._numbers)

    def _begin(self, observation: Any, info: Any, lane: int) -> None:
        self.store.begin(self._parts("observation", observation), self._infos(info), state=self._state(), lane=lane)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0 else None


class TupleRecorder(_TupleRecorder, gymnasium.Wrapper):
    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The inner environment's: one made from it again is not recorded."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        observation, info = result = from_reset(self.env.reset(seed=seed, options=options))
        self._begin(observation, info, self._lane)
        return result

    def step(self, action: Any) -> Any:
        self._check_ready()
        living = self._living(self._lane)
        actions = self._parts("action", action) if living else {}
        return self._attempt(self._step, action, {agent: self._copy_action(agent, actions[agent]) for agent in living})

    def _step(self, action: Any, moves: dict[Agent, Tree]) -> Any:
        observation, *scalars, info = result = from_step(self.env.step(action))
        step = self._as_step(moves, observation, scalars, info, self._extras)
        if moves:
            state = self._state_spec and self._state(moves.keys() <= self._flagged("termination", step.terminations))
            self.store.add(*step[:6], state=state, extras=step.extras, lane=self._lane)
        elif not self._is_over(step):  # An Autoreset wrapper's reset, which is no step.
            self._begin(observation, info, self._lane)
        return result


class TupleVectorRecorder(_TupleRecorder, VectorWrapper):
    """An agent's part of an observation or an action is `[copies, ...]`. Rewards and flags may be `[copies, A]`."""

    def __init__(self, env: Any, *args: Any) -> None:
        super().__init__(env, *args)
        self._lanes = range(self._lane, self._lane + env.num_envs)
        self._resets_in_last_step = vector_api.autoreset_mode(env) is AutoresetMode.SAME_STEP

    def set_extras(self, extras: Mapping[Any, Any]) -> None:
        """Give the next step's extras, `{agent: {name: [copies, ...]}}`. Those left out are read from its infos."""
        self._extras = self._copy_extras_by_agent(extras, (self.num_envs,))

    def _by_copy(self, kind: str, label: str, value: Any) -> list[tuple[Tree, ...]]:
        """For each copy, a part for each agent."""
        by_agent = []
        for agent, part in self._parts(label, value).items():
            spec = self.store.rings.schema.specs[kind][self._numbers[agent]]
            arrays = convert(spec, part, label, (agent,), (self.num_envs,))
            by_agent.append([spec.build(array[copy] for array in arrays) for copy in range(self.num_envs)])
        return list(zip(*by_agent, strict=True))

    def _info_of_copy(self, infos: Any, copy: int) -> dict[str, Any]:
        return {key: vector_api.entry(infos, key, copy) for key in (MASK, *self._extra_specs)}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options, np.flatnonzero(vector_api.reset_mask(self.env, options)))

    def _reset(self, seed: Any, options: Any, copies: np.ndarray) -> Any:
        observations, infos = result = from_reset(self.env.reset(seed=seed, options=options))
        shown = self._by_copy("obs", "observation", observations)
        for copy in copies.tolist():
            self._begin(shown[copy], self._info_of_copy(infos, copy), self._lanes[copy])
        return result

    def step(self, actions: Any) -> Any:
        self._check_ready()
        moves = [
            {agent: self._copy_action(agent, parts[self._numbers[agent]]) for agent in self._living(lane)}
            for lane, parts in zip(self._lanes, self._by_copy("action", "action", actions), strict=True)
        ]
        return self._attempt(self._step, actions, moves)

    def _step(self, actions: Any, moves: list[dict[Agent, Tree]]) -> Any:
        observations, *scalars, infos = result = from_step(self.env.step(actions))
        shown = self._by_copy("obs", "observation", observations)
        by_copy = zip(self._lanes, moves, *map(self._rows, ("rewards", "terminations", "truncations"), scalars))  # noqa: B905
        steps = {}
        begun = []
        for copy, (lane, own_moves, *own_scalars) in enumerate(by_copy):
            extras = map_tree(lambda array: array[copy], self._extras)  # noqa: B023
            step = self._as_step(own_moves, shown[copy], own_scalars, self._info_of_copy(infos, copy), extras)
            is_over = self._is_over(step)
            was_reset = is_over if self._resets_in_last_step else not (own_moves or is_over)
            if own_moves:
                steps[lane] = self._with_final_values(step, infos, copy) if was_reset else step
            if was_reset:
                begun.append(copy)
        add_to_lanes(self.store, steps)
        for copy in begun:
            self._begin(shown[copy], self._info_of_copy(infos, copy), self._lanes[copy])
        return result

    def _rows(self, label: str, values: Any) -> np.ndarray:
        array = to_numpy(values)
        if array.shape[:1] != (self.num_envs,):
            raise refusal(f"{label} have shape {array.shape}, but need a row for each of the {self.num_envs} copies")
        return array

    def _with_final_values(self, step: Step, infos: Any, copy: int) -> Step:
        final = vector_api.entry(infos, "final_obs", copy)
        if final is None:
            raise vector_api.lacks_final_observation("final_obs")
        final_infos = self._infos(self._info_of_copy(vector_api.final_infos(infos), copy))
        return step._replace(observations=self._parts("observation", final), infos=final_infos)
