"""Recording vector environments: one lane per copy, written with `begin_batch` and `add_batch`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from marl_replay.common import cached_property, names_in_words
from marl_replay.schema import (
    MASK,
    Agent,
    Copier,
    MaskSpec,
    SpaceSpec,
    Tree,
    check_action,
    convert,
    layers,
    map_tree,
    refusal,
    to_numpy,
)
from marl_replay.store import Store, VectorSteps
from marl_replay.wrappers import vector_api
from marl_replay.wrappers.base import Recorder


class _VectorRecorder(Recorder, VectorWrapper):
    _final_key: str | None = None
    """Where the infos keep the final observation, if a copy resets in the step that ends it."""
    _has_final_info = False
    _is_watched = False
    """Whether `_watch` has to see each step."""

    def __init__(self, env: Any, store: Store, lane: int, agents: list[Agent]) -> None:
        super().__init__(env, store, lane, agents)
        self._who = tuple(agents)
        self._lanes = range(lane, lane + env.num_envs // len(agents))
        self._obs_spec: SpaceSpec = store.rings.schema.specs["obs"][0]
        self._action_spec: SpaceSpec = self._action_specs[agents[0]]
        self._actions = Copier(self._action_spec, [leaf.limits() for leaf in self._action_spec.leaves], env.num_envs)
        self._moves = self._action_spec.build(self._actions.arrays)
        """The copy of the last actions."""

    @cached_property
    def _steps(self) -> VectorSteps:
        return VectorSteps(self.store, self._lanes, self._final_key, self._has_final_info)

    def set_extras(self, extras: Mapping[Any, Any]) -> None:
        """Give the next step's extras, `{name: array}`, in the order of the actions."""
        self._extras = self._copy_extras(extras, self._who, (self.env.num_envs,))

    def _by_lane(self, tree: Tree, lanes: np.ndarray) -> Tree:
        """`[num_envs, ...]` as `[lanes, agents, ...]`, for the lanes that a bool mask names."""
        chosen = slice(None) if lanes.all() else lanes
        return map_tree(lambda array: array.reshape(len(lanes), len(self._who), *array.shape[1:])[chosen], tree)

    def _per_entry(self, lanes: np.ndarray) -> np.ndarray:
        return lanes.repeat(len(self._who))

    def _observations(self, observations: Tree) -> list[np.ndarray]:
        return convert(self._obs_spec, observations, "observation", self._who, (self.env.num_envs,))

    def _info(self, infos: Any, key: str, spec: SpaceSpec, wanted: np.ndarray, arrays: list[np.ndarray]) -> np.ndarray:
        """Copy the `wanted` entries' infos under `key` into `arrays`. Returns the entries that have none."""
        values: Any = infos.get(key) if isinstance(infos, dict) else None
        if spec.is_leaf and hasattr(values, "shape") and values.dtype != object:
            found = wanted & to_numpy(infos.get(f"_{key}", True))
            arrays[0][found] = convert(spec, values, key, self._who, wanted.shape)[0][found]
            return wanted & ~found
        missing = wanted.copy()
        for env_index in np.flatnonzero(wanted).tolist():  # These infos come entry by entry.
            if (value := vector_api.entry(infos, key, env_index)) is not None:
                who = (self._who[env_index % len(self._who)],)
                missing[env_index] = False
                for array, part in zip(arrays, convert(spec, value, key, who), strict=True):
                    array[env_index] = part
        return missing

    def _column(self, key: str, spec: SpaceSpec, infos: Any, wanted: np.ndarray, reset: np.ndarray) -> tuple[Tree, Any]:
        """An info of each `wanted` entry (a blank if it has none), and those that have none.

        The `reset` entries have begun again in this step, so theirs is taken from the final infos.
        """
        arrays = spec.blank(wanted.shape)
        missing = self._info(infos, key, spec, wanted & ~reset, arrays)
        if (wanted & reset).any():
            final_infos = vector_api.final_infos(infos) if self._has_final_info else {}
            missing |= self._info(final_infos, key, spec, wanted & reset, arrays)
        return spec.build(arrays), missing

    def _masks(self, infos: Any, lanes: np.ndarray, reset: np.ndarray) -> Tree:
        rings = self.store.rings
        has_started = rings.started  # From then on the schema stays, also if another process has started the store.
        spec = rings.schema.specs["mask"][0]
        if spec is None and rings.schema.mask_in_obs(0) is None and not has_started:
            examples = (vector_api.entry(infos, MASK, env_index) for env_index in range(self.env.num_envs))
            if (example := next((mask for mask in examples if mask is not None), None)) is not None:
                space = rings.schema.masks_like({self._who[0]: example})[self._who[0]]
                spec = MaskSpec(space, self._action_spec.space, in_infos=True)
        return spec and self._by_lane(self._column(MASK, spec, infos, self._per_entry(lanes), reset)[0], lanes)

    def _begin(self, observations: list[np.ndarray], infos: Any, lanes: np.ndarray) -> None:
        if lanes.any():
            self.store.begin_batch(
                self._by_lane(self._obs_spec.build(observations), lanes),
                action_masks=self._masks(infos, lanes, np.zeros(self.env.num_envs, bool)),
                lanes=self._lane + np.flatnonzero(lanes),
            )

    def _reset(self, seed: Any, options: Any, lanes: np.ndarray) -> Any:
        observations, infos = result = self.env.reset(seed=seed, options=options)
        infos = vector_api.supersuit_infos(self.env, infos) if isinstance(infos, list) else infos
        self._begin(self._observations(observations), infos, lanes)
        return result

    def _open_lanes(self) -> np.ndarray:
        return self.store.rings.cursors["alive"][self._lanes.start : self._lanes.stop].any(1)

    def _prepare(self, actions: Tree) -> None:
        """Check and copy the actions. Those of a copy that is about to be reset may be outside their space."""
        if self._blocked:
            self._check_ready()
        if self._actions.takes(actions):
            return
        spec = self._action_spec
        arrays = convert(spec, actions, "action", self._who, (self.env.num_envs,))
        by_lane = self._by_lane(tuple(arrays), self._open_lanes())
        for position, agent in enumerate(self._who):
            check_action(spec, [array[:, position] for array in by_lane], agent)
        self._actions.fill(arrays)

    def step(self, actions: Tree) -> Any:
        self._prepare(actions)
        return self._attempt(self._record, self.env.step, actions)

    def _record(self, step: Any, *actions: Tree) -> Any:
        result = step(*actions)
        if self._is_watched or not self._steps.add(self._moves, result, self._extras):
            self._add(*result)
        return result

    def _add(self, observations: Tree, *outcome: Any) -> None:
        """What the fast path has declined."""
        lanes = self._open_lanes()
        *scalars, infos = outcome
        rewards, terminations, truncations = map(to_numpy, scalars)
        if len(self._who) == 1:
            self._refuse_unnamed_agents(scalars, lead=1)
        shown = final = self._observations(observations)
        done = vector_api.is_done(terminations, truncations)
        by_lane = done.reshape(len(lanes), -1)
        ended = by_lane.all(1)
        if len(self._who) > 1 and (by_lane.any(1) != ended).any():
            raise refusal("An agent ended before its copy did. Record each copy into a lane: store=, lane=")
        reset = done & (self._final_key is not None)
        if self._final_key and reset.any():
            final = [array.copy() for array in shown]
            if self._info(infos, self._final_key, self._obs_spec, reset, final).any():
                raise vector_api.lacks_final_observation(self._final_key)
        self._watch(final, rewards, terminations, truncations)
        if lanes.any():
            extras = dict(self._extras)
            for name, spec in self._extra_specs.items():
                if name not in extras:
                    extras[name], missing = self._column(name, spec, infos, self._per_entry(lanes), reset)
                    if missing.any():
                        raise refusal(
                            f"extra {name!r} of {names_in_words(self._who)} is in neither set_extras nor the infos"
                        )
            self.store.add_batch(
                self._by_lane(self._moves, lanes),
                *self._by_lane((self._obs_spec.build(final), rewards, terminations != 0, truncations != 0), lanes),
                action_masks=self._masks(infos, lanes, reset),
                extras=self._by_lane(extras, lanes),
                lanes=self._lane + np.flatnonzero(lanes),
            )
        # Without same-step resets, a copy's next call after its end is its reset, and no step.
        self._begin(shown, infos, (ended | ~lanes) if self._final_key else (~lanes & ~ended))

    def _watch(self, final: list[np.ndarray], rewards: np.ndarray, terminations: Any, truncations: Any) -> None:
        """Look for signs of a wrapper that cannot be seen from here."""


class GymnasiumVectorRecorder(_VectorRecorder):
    _has_final_info = True

    def __init__(self, env: Any, *args: Any) -> None:
        super().__init__(env, *args)
        self._final_key = "final_obs" if vector_api.autoreset_mode(env) is AutoresetMode.SAME_STEP else None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options, vector_api.reset_mask(self.env, options))


class SuperSuitVectorRecorder(_VectorRecorder):
    _final_key = "terminal_observation"
    _is_under_way = False

    def __init__(self, env: Any, *args: Any) -> None:
        super().__init__(env, *args)
        self._is_watched = any(hasattr(layer, "pipes") for layer in layers(env))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options, np.ones(len(self._lanes), bool))

    def _prepare(self, actions: Tree) -> None:
        if self._extra_specs and (missing := self._extra_specs.keys() - self._extras.keys()):
            raise refusal(
                f"extra {names_in_words(missing)} of {names_in_words(self._who)} must be given with set_extras: "
                "SuperSuit overwrites an episode's last infos"
            )
        super()._prepare(actions)

    def step_async(self, actions: Tree) -> None:
        self._prepare(actions)
        self._is_under_way = True
        self._blocked = "Call step_wait, or reset: the last step_async has not been finished."
        self.env.step_async(actions)

    def step_wait(self) -> Any:
        if not self._is_under_way:
            raise RuntimeError("Call step_async before step_wait.")
        self._is_under_way = False
        return self._attempt(self._record, self.env.step_wait)

    def _watch(self, final: list[np.ndarray], rewards: np.ndarray, terminations: Any, truncations: Any) -> None:
        if not self._is_watched or not self._obs_spec.is_leaf or final[0][0].size < 2:
            return
        blank = ~final[0].reshape(len(rewards), -1).any(1) & (rewards == 0)
        advice = "Record beneath that wrapper, each copy into a lane: mr.record(env, store=store, lane=i)"
        if (blank & (terminations != 0) & (truncations != 0)).any():
            raise refusal(f"A copy ended with zeros and both flags, the false step of black_death_v3. {advice}")
        if blank.any():
            warnings.warn(
                f"An agent sees only zeros. If a black-death wrapper in the worker processes hides its death, "
                f"they are being stored as steps. {advice}.",
                stacklevel=6,
            )
