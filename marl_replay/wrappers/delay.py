"""`delay_observations`: shows a policy, step by step, what a sampler with `delay=` gives as `augmented_obs`."""

import copy
from collections.abc import Mapping
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.vector.utils import batch_space
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from marl_replay.sampling import Options, checked_options
from marl_replay.schema import MASK, ONLY_AGENT, Agent, Kind, Tree, flags_by_agent, kind_of, layers
from marl_replay.wrappers import vector_api
from marl_replay.wrappers.delay_line import DelayLine
from marl_replay.wrappers.tuples import TupleRecorder, TupleVectorRecorder


def delay_observations(
    env: Any,
    delay: int | Mapping[Any, int],
    *,
    history: int | None = None,
    padding: Literal["zeros", "repeat"] = "zeros",
) -> Any:
    """Show each agent its observation of `delay` steps ago and its actions since, as one float32 vector.

    That is the `augmented_obs` of a sampler with the same options. Put this outside the recorder, which then stores
    the true observations. Rewards and flags stay current, and so does the action mask, in the infos.

    Args:
        delay: a number of steps, or a dict with every agent's.
        history: as for `Sampler`.
        padding: as for `Sampler`.

    Raises:
        ValueError: `env` is VMAS, or has a recorded Tuple of agents. Act on `latest().augmented_obs` there.

    Examples:
        >>> from marl_replay.envs import Counting  # Agent i sees [i, episode, step], and has 4 actions.
        >>> env = mr.delay_observations(mr.record(Counting(agents=1), capacity=100), delay=1)
        >>> observations, infos = env.reset()
        >>> observations, *_ = env.step({"agent_0": 2})
        >>> observations["agent_0"].tolist()  # What it saw at step 0, and then its action, one-hot.
        [0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    """
    if delay is None:
        raise ValueError("delay must be a whole number of at least 0, but is None.")
    options = checked_options("delay_observations", {"delay": delay, "history": history, "padding": padding})
    is_vmas = kind_of(env) in (Kind.VMAS, Kind.VMAS_VECTOR)
    if is_vmas or any(isinstance(layer, TupleRecorder | TupleVectorRecorder) for layer in layers(env)):
        raise ValueError(
            "delay_observations does not work on VMAS or a Tuple of agents. Act on latest().augmented_obs instead."
        )
    wrappers: dict[Kind, Any] = {Kind.PARALLEL: DelayedParallel, Kind.AEC: DelayedAEC, Kind.SINGLE: DelayedSingle}
    return wrappers.get(kind_of(env), DelayedVector)(env, options)


def _with_mask(info: Any, observation: Tree) -> Any:
    return {**info, MASK: observation[MASK]} if isinstance(observation, Mapping) and MASK in observation else info


class _PerAgent:
    env: Any

    def __init__(self, env: Any, options: Options) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._options = options
        self._lines: dict[Agent, DelayLine] = {}
        self._living: set[Agent] = set()
        """The agents whose lines go on with their next observation, instead of beginning anew."""
        for agent in getattr(env, "possible_agents", ()):
            self._line(agent)

    def _line(self, agent: Agent) -> DelayLine:
        if agent not in self._lines:
            env = self.env
            self._lines[agent] = DelayLine(agent, env.observation_space(agent), env.action_space(agent), self._options)
        return self._lines[agent]

    def observation_space(self, agent: Agent) -> spaces.Space:
        return self._line(agent).space


class DelayedParallel(_PerAgent, BaseParallelWrapper):
    """If the agents act at different times, the delay counts an agent's own actions."""

    _moves: dict[Agent, np.ndarray]
    """The flat actions whose outcome is still to come."""

    def _show(self, observations: Any, infos: Any, flagged: set[Agent]) -> Any:
        shown = dict(observations)
        infos = dict(infos)
        listed = set(self.env.agents)
        self._living = set()
        for agent, observation in observations.items():
            if agent in flagged or (agent in listed and observation is not None):
                shown[agent] = self._line(agent).advance(self._moves.pop(agent, None), observation)
                self._living.add(agent)
            elif agent in self._lines and observation is not None:  # It is not asked, so its line stays as it is.
                line = copy.deepcopy(self._line(agent)) if agent in self._moves else self._line(agent)
                shown[agent] = line.advance(self._moves.get(agent), observation)
            else:
                continue
            infos[agent] = _with_mask(infos.get(agent, {}), observation)
        self._living -= flagged
        self._moves = {agent: move for agent, move in self._moves.items() if agent not in flagged}
        return shown, infos

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._moves = {}
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._show(observations, infos, flagged=set())

    def step(self, actions: dict[Any, Any]) -> Any:
        flat = {agent: self._line(agent).flat("action", actions[agent]) for agent in actions if agent in self._living}
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        self._moves.update(flat)
        both = [flags_by_agent("flags", flags, self._lines) for flags in (terminations, truncations)]
        flagged = {agent for agent in self._lines if any(flags.get(agent) for flags in both)}
        shown, infos = self._show(observations, infos, flagged)
        return shown, rewards, terminations, truncations, infos


class DelayedAEC(_PerAgent, BaseWrapper):
    """The delay counts an agent's own turns."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._living = set()
        self._now: dict[Agent, Tree] = {}
        self.env.reset(seed=seed, options=options)
        # A mask may come beside what the observation's space declares.
        self._has_dicts = bool(self.env.agents) and isinstance(self._observation(self.env.agent_selection), Mapping)

    def _observation(self, agent: Agent) -> Tree:
        if agent not in self._now:
            self._now[agent] = self.env.observe(agent)
        return self._now[agent]

    def _look(self, agent: Agent) -> np.ndarray:
        """Put what the agent sees just now at the end of its line. That can change with each move of another."""
        line = self._line(agent)
        observation = line.flat("observation", self._observation(agent))
        if agent in self._living:
            line.replace_newest(observation)
        else:
            line.begin(observation)
        return observation

    def observe(self, agent: Agent) -> Any:
        self._look(agent)
        return self._line(agent).vectors()[0]

    @property
    def infos(self) -> Any:
        def current(agent: Agent, info: Any) -> Any:
            masked = self._has_dicts or isinstance(self.env.observation_space(agent), spaces.Dict)
            return _with_mask(info, self._observation(agent)) if masked else info

        return {agent: current(agent, info) for agent, info in self.env.infos.items()}

    def step(self, action: Any) -> None:
        agent = self.env.agent_selection
        if action is None:
            self.env.step(action)
            self._living.discard(agent)
        else:
            observation = self._look(agent)
            flat_action = self._line(agent).flat("action", action)
            self.env.step(action)
            self._line(agent).step(flat_action, observation)  # The next look replaces this observation.
            self._living.add(agent)
        self._now = {}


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
        self._line = DelayLine(_only_agent(env), env.observation_space, env.action_space, options)
        self.observation_space = self._line.space
        self._alive = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._alive = True
        return self._line.advance(None, observation), _with_mask(info, observation)

    def step(self, action: Any) -> Any:
        flat_action = self._line.flat("action", action) if self._alive else None
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._alive = not (terminated or truncated)
        shown = self._line.advance(flat_action, observation)
        return shown, reward, terminated, truncated, _with_mask(info, observation)


class DelayedVector(_ShowsRecorder, VectorWrapper):
    def __init__(self, env: Any, options: Options) -> None:
        VectorWrapper.__init__(self, env)
        delay = options["delay"]
        if isinstance(delay, Mapping) and len(set(delay.values())) > 1:
            raise ValueError("A vector environment has one observation space, so all agents need the same delay.")
        agent = next(iter(delay)) if isinstance(delay, Mapping) else _only_agent(env)
        self._supersuit = kind_of(env) is Kind.SUPERSUIT_VECTOR
        if self._supersuit:
            self._line = DelayLine(agent, env.observation_space, env.action_space, options, env.num_envs)
            self.observation_space = self._line.space
            self._final_key = "terminal_observation"
        else:
            self._line = DelayLine(agent, env.single_observation_space, env.single_action_space, options, env.num_envs)
            self.single_observation_space = self._line.space
            self.observation_space = batch_space(self._line.space, env.num_envs)
            self._final_key = "final_obs" if vector_api.autoreset_mode(env) is AutoresetMode.SAME_STEP else ""
        self._lead = (env.num_envs,)
        self._ended = np.zeros(env.num_envs, bool)
        """The entries whose next observation begins an episode."""

    def _show(self, begins: np.ndarray, observations: Tree, infos: Any) -> tuple[Any, Any]:
        if begins.any():
            self._line.begin(self._line.flat("observation", observations, self._lead), begins)
        if isinstance(observations, Mapping) and MASK in observations:
            if isinstance(infos, dict):
                infos = {**infos, MASK: observations[MASK], f"_{MASK}": np.ones(len(begins), bool)}
            else:
                infos = [{**info, MASK: mask} for info, mask in zip(infos, observations[MASK], strict=True)]
        return self._line.vectors(), infos

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        begins = vector_api.reset_mask(self.env, None if self._supersuit else options)
        result: Any = self.env.reset(seed=seed, options=options)
        observations, infos = result
        infos = vector_api.supersuit_infos(self.env, infos) if self._supersuit else infos
        self._ended &= ~begins
        return self._show(begins, observations, infos)

    def step(self, actions: Tree) -> Any:
        line = self._line
        flat_actions = line.flat("action", actions, self._lead)
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        flat = line.flat("observation", observations, self._lead)
        done = vector_api.is_done(terminations, truncations)
        was_reset = np.flatnonzero(done).tolist() if self._final_key else []
        for env_index in was_reset:
            flat[env_index] = line.flat("observation", vector_api.entry(infos, self._final_key, env_index))[0]
        line.step(flat_actions, flat, ~self._ended)
        for env_index, final in zip(was_reset, line.vectors()[was_reset] if was_reset else (), strict=True):
            if isinstance(infos, dict):
                infos[self._final_key][env_index] = final
            else:
                infos[env_index] = {**infos[env_index], self._final_key: final}
        begins = done if self._final_key else self._ended
        self._ended = self._ended if self._final_key else done
        shown, infos = self._show(begins, observations, infos)
        return shown, rewards, terminations, truncations, infos
