"""`delay_observations`: shows a policy, step by step, what a sampler with `delay=` gives as `augmented_obs`."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.vector.utils import batch_space
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from marl_replay.sampling.options import Options
from marl_replay.store.environments import ONLY_AGENT, Kind, kind_of
from marl_replay.store.layout import MASK
from marl_replay.store.spaces import Agent, Spec, Tree, flatten
from marl_replay.store.stage import convert
from marl_replay.wrappers import slots


def delay_observations(
    env: Any,
    delay: int | Mapping[Any, int],
    *,
    history: int | None = None,
    padding: Literal["zeros", "repeat"] = "zeros",
) -> Any:
    """Show each agent its observation of `delay` steps ago and its actions since, as one float32 vector.

    Put it outside the recorder, which then stores the true observations. Rewards and flags stay current, and
    so does the action mask, in the infos. `delay` may be a dict with every agent's.
    """
    if delay is None:
        raise ValueError("delay must be a whole number of at least 0, but is None.")
    options = Options(delay=delay, history=history, padding=padding)
    wrappers: dict[Kind, Any] = {Kind.PARALLEL: DelayedParallel, Kind.AEC: DelayedAEC, Kind.SINGLE: DelayedSingle}
    return wrappers.get(kind_of(env), DelayedVector)(env, options)


class _Sight(NamedTuple):
    """What some slots see now. All but `age` are flattened, `[slots, frames, size]`, oldest first."""

    frames: np.ndarray
    on_the_way: np.ndarray
    actions: np.ndarray
    age: np.ndarray

    def vectors(self) -> np.ndarray:
        return np.concatenate([part.reshape(len(part), -1) for part in (self.frames, self.actions)], axis=1)


class _Lens:
    """Moves a `_Sight` on. `lead` is `(slots,)` for values that come in arrays."""

    def __init__(self, agent: Agent, seen: Any, done: Any, options: Options, lead: tuple[int, ...] = ()) -> None:
        self._agent, self._lead, self._specs = agent, lead, {"observation": Spec(seen), "action": Spec(done)}
        self._delay, self._history, self._repeat = (
            options.delay_of(agent),
            options.history or 1,
            options.padding == "repeat",
        )
        self._action_size = spaces.flatdim(done)
        size = self._history * spaces.flatdim(seen) + self._delay * self._action_size
        self.space = spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def flat(self, label: str, value: Tree, lead: tuple[int, ...] | None = None) -> np.ndarray:
        """`[slots, 1, size]`, by way of the space's dtype, as a store would hold it."""
        spec, lead = self._specs[label], self._lead if lead is None else lead
        flat = flatten(spec.space, spec.build(convert(spec, value, label, (self._agent,), lead)), lead)
        return flat.reshape(lead[0] if lead else 1, 1, -1)

    def first(self, frame: np.ndarray) -> _Sight:
        frames = frame.repeat(self._history, axis=1)
        if not self._repeat:
            frames[:, :-1] = 0
        actions = np.zeros((len(frame), self._delay, self._action_size), np.float32)
        return _Sight(frames, frame.repeat(self._delay, axis=1), actions, np.zeros(len(frame), int))

    def after(self, sight: _Sight, action: np.ndarray, frame: np.ndarray) -> _Sight:
        line = np.concatenate([sight.on_the_way, frame], axis=1)
        arrives = (sight.age >= self._delay)[:, None, None]
        frames = np.where(arrives, np.concatenate([sight.frames[:, 1:], line[:, :1]], axis=1), sight.frames)
        return _Sight(frames, line[:, 1:], np.concatenate([sight.actions, action], axis=1)[:, 1:], sight.age + 1)

    def see(self, past: tuple[_Sight, np.ndarray] | None, observation: Tree) -> _Sight:
        """The sight after a sight and the action taken on it, or at a life's start."""
        frame = self.flat("observation", observation)
        return self.first(frame) if past is None else self.after(*past, frame)


def _with_mask(info: Any, observation: Tree) -> Any:
    return {**info, MASK: observation[MASK]} if isinstance(observation, Mapping) and MASK in observation else info


class _PerAgent:
    env: Any

    def __init__(self, env: Any, options: Options) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._options = options
        self._lenses: dict[Agent, _Lens] = {}
        self._sights: dict[Agent, _Sight] = {}
        for agent in getattr(env, "possible_agents", ()):
            self._lens(agent)

    def _lens(self, agent: Agent) -> _Lens:
        if agent not in self._lenses:
            env = self.env
            self._lenses[agent] = _Lens(agent, env.observation_space(agent), env.action_space(agent), self._options)
        return self._lenses[agent]

    def observation_space(self, agent: Agent) -> spaces.Space:
        return self._lens(agent).space


class DelayedParallel(_PerAgent, BaseParallelWrapper):
    def _show(self, pasts: dict[Agent, Any], observations: Any, infos: Any) -> Any:
        shown, infos, living = dict(observations), dict(infos), set(self.env.agents)
        self._sights = {}
        for agent, observation in observations.items():
            if agent in living or agent in self._lenses:
                sight = self._lens(agent).see(pasts.get(agent), observation)
                shown[agent], infos[agent] = sight.vectors()[0], _with_mask(infos.get(agent, {}), observation)
                if agent in living:
                    self._sights[agent] = sight
        return shown, infos

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._show({}, *self.env.reset(seed=seed, options=options))

    def step(self, actions: dict[Any, Any]) -> Any:
        pasts = {
            a: (sight, self._lens(a).flat("action", actions[a])) for a, sight in self._sights.items() if a in actions
        }
        observations, *outcome, infos = self.env.step(actions)
        shown, infos = self._show(pasts, observations, infos)
        return shown, *outcome, infos


class DelayedAEC(_PerAgent, BaseWrapper):
    """The delay counts an agent's own turns."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._pasts: dict[Agent, Any] = {}
        self._now: dict[Agent, Tree] = {}
        self.env.reset(seed=seed, options=options)

    def _observation(self, agent: Agent) -> Tree:
        if agent not in self._now:
            self._now[agent] = self.env.observe(agent)
        return self._now[agent]

    def observe(self, agent: Agent) -> Any:
        return self._lens(agent).see(self._pasts.get(agent), self._observation(agent)).vectors()[0]

    @property
    def infos(self) -> Any:
        def current(agent: Agent, info: Any) -> Any:
            masked = isinstance(self.env.observation_space(agent), spaces.Dict)
            return _with_mask(info, self._observation(agent)) if masked else info

        return {agent: current(agent, info) for agent, info in self.env.infos.items()}

    def step(self, action: Any) -> None:
        agent, past = self.env.agent_selection, None
        if action is not None:
            lens = self._lens(agent)
            past = lens.see(self._pasts.get(agent), self._observation(agent)), lens.flat("action", action)
        self.env.step(action)
        self._pasts[agent], self._now = past, {}


def _only_agent(env: Any) -> Agent:
    return env.store.agents[0] if hasattr(env, "store") else ONLY_AGENT


class _ShowsRecorder:
    """Gymnasium's wrappers forward nothing, so pass on what a recorder underneath offers."""

    def __getattr__(self, name: str) -> Any:
        if name in ("store", "set_extras"):
            return getattr(self.env, name)
        raise AttributeError(name)


class DelayedSingle(_ShowsRecorder, gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: Any, options: Options) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, options=options)
        gymnasium.Wrapper.__init__(self, env)
        self._lens = _Lens(_only_agent(env), env.observation_space, env.action_space, options)
        self.observation_space = self._lens.space
        self._sight: _Sight | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._sight = self._lens.see(None, observation)
        return self._sight.vectors()[0], _with_mask(info, observation)

    def step(self, action: Any) -> Any:
        past = self._sight and (self._sight, self._lens.flat("action", action))
        observation, reward, terminated, truncated, info = self.env.step(action)
        sight = self._lens.see(past, observation)
        self._sight = None if terminated or truncated else sight
        return sight.vectors()[0], reward, terminated, truncated, _with_mask(info, observation)


class DelayedVector(_ShowsRecorder, VectorWrapper):
    def __init__(self, env: Any, options: Options) -> None:
        VectorWrapper.__init__(self, env)
        if isinstance(options.delay, Mapping) and len(set(options.delay.values())) > 1:
            raise ValueError("A vector environment has one observation space, so all agents need the same delay.")
        agent = next(iter(options.delay)) if isinstance(options.delay, Mapping) else _only_agent(env)
        lens = functools.partial(_Lens, agent, options=options, lead=(env.num_envs,))
        self._supersuit = kind_of(env) is Kind.SUPERSUIT_VECTOR
        if self._supersuit:
            self._lens = lens(env.observation_space, env.action_space)
            self.observation_space, self._final_key = self._lens.space, "terminal_observation"
        else:
            self._lens = lens(env.single_observation_space, env.single_action_space)
            self.single_observation_space = self._lens.space
            self.observation_space = batch_space(self._lens.space, env.num_envs)
            self._final_key = "final_obs" if slots.autoreset_mode(env) is AutoresetMode.SAME_STEP else ""
        self._ended = np.zeros(env.num_envs, bool)

    def _show(self, sight: _Sight | None, fresh: np.ndarray, observations: Tree, infos: Any) -> tuple[Any, Any]:
        first = self._lens.first(self._lens.flat("observation", observations))
        for part, start in zip(sight or first, first, strict=True):
            part[fresh] = start[fresh]
        self._sight = sight or first
        if isinstance(observations, Mapping) and MASK in observations:
            if isinstance(infos, dict):
                infos = {**infos, MASK: observations[MASK], f"_{MASK}": np.ones(len(fresh), bool)}
            else:
                infos = [{**info, MASK: mask} for info, mask in zip(infos, observations[MASK], strict=True)]
        return self._sight.vectors(), infos

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        fresh = slots.reset_mask(self.env, None if self._supersuit else options)
        result: Any = self.env.reset(seed=seed, options=options)
        observations, infos = result
        infos = slots.supersuit_infos(self.env, infos) if self._supersuit else infos
        self._ended &= ~fresh
        return self._show(vars(self).get("_sight"), fresh, observations, infos)

    def step(self, actions: Tree) -> Any:
        moves = self._lens.flat("action", actions)
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        frames, done = self._lens.flat("observation", observations), slots.is_done(terminations, truncations)
        reset = np.flatnonzero(done).tolist() if self._final_key else []
        for slot in reset:
            frames[slot] = self._lens.flat("observation", slots.entry(infos, self._final_key, slot), ())[0]
        sight = self._lens.after(self._sight, moves, frames)
        for slot, final in zip(reset, sight.vectors()[reset], strict=True):
            if isinstance(infos, dict):
                infos[self._final_key][slot] = final
            else:
                infos[slot] = {**infos[slot], self._final_key: final}
        fresh, self._ended = done if self._final_key else self._ended, done
        shown, infos = self._show(sight, fresh, observations, infos)
        return shown, rewards, terminations, truncations, infos
