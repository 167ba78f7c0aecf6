"""Recording a Gymnasium environment, as the case of one agent."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from marl_replay.schema import as_flag
from marl_replay.wrappers.base import Recorder, from_reset, from_step


class SingleRecorder(Recorder, gymnasium.Wrapper):
    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The inner environment's: one made from it again is not recorded."""
        return self.env.spec

    def set_extras(self, extras: Mapping[Any, Any]) -> None:
        """Give the next step's extras, as `{name: value}` or `{agent: {name: value}}`."""
        (agent,) = self._numbers
        super().set_extras(extras if agent in extras and agent not in self._extra_specs else {agent: extras})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        observation, info = result = from_reset(self.env.reset(seed=seed, options=options))
        self._begin(observation, info)
        return result

    def _begin(self, observation: Any, info: Any) -> None:
        (agent,) = self._numbers
        self.store.begin({agent: observation}, {agent: info}, state=self._state(), lane=self._lane)
        self._alive = True

    def step(self, action: Any) -> Any:
        self._check_ready()
        (agent,) = self._numbers
        move = self._copy_action(agent, action) if self._alive else None
        return self._attempt(self._step, action, move)

    def _step(self, action: Any, move: Any) -> Any:
        (agent,) = self._numbers
        observation, reward, terminated, truncated, info = result = from_step(self.env.step(action))
        self._refuse_unnamed_agents((reward, terminated, truncated), lead=0)
        if self._alive:
            parts = [{agent: part} for part in (move, *result)]
            state = self._state_spec and self._state(as_flag(terminated, "termination", agent))
            self.store.add(*parts, state=state, extras=self._extras, lane=self._lane)
            self._alive = not (terminated or truncated)
        elif not (terminated or truncated):  # An Autoreset wrapper's reset, which is no step.
            self._begin(observation, info)
        return result
