"""Recording PettingZoo's parallel API."""

from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper

from marl_replay.rings import STEADY
from marl_replay.wrappers.base import FAILED, WHOLE, Recorder


class ParallelRecorder(Recorder, BaseParallelWrapper):
    _acting: list[Any]
    """The agents that are alive in the store."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        observations, infos = result = self.env.reset(seed=seed, options=options)
        self._begin(observations, infos, self.env.agents)
        return result

    def _begin(self, observations: Any, infos: Any, agents: Any) -> None:
        first = {agent: observations[agent] for agent in agents if agent in self._numbers and agent in observations}
        self.store.begin(first, infos, state=self._state(), lane=self._lane)
        self._acting = [agent for agent in self._numbers if agent in first]

    def step(self, actions: dict[Any, Any]) -> Any:
        # This runs with caches cold from the environment's step, so the common case is kept short.
        if self._blocked:
            self._check_ready()
        moves = {}
        choices = self._choices
        for agent in self._acting:
            action: Any = actions.get(agent)
            plain = type(action) in WHOLE and choices[agent][0] <= action < choices[agent][1]
            moves[agent] = action if plain else self._copy_action(agent, action)
        self._blocked = FAILED
        try:
            observations, rewards, terminations, truncations, _ = result = self.env.step(actions)
            rings = self.store.rings
            if moves and self._state_spec is None:
                with rings.lock:
                    staged = rings.stage_plain_dicts(
                        self._lane, moves, observations, rewards, terminations, truncations
                    )
                    if staged == STEADY:
                        rings.commit()
                        self._blocked = None
                        return result
        except BaseException:
            self._abandon()
            raise
        self._attempt(self._add, moves, *result)
        return result

    def _add(
        self, moves: Any, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> None:
        """`moves` are the checked copies of the recorded agents' actions."""
        if not moves:  # The recorded agents are all gone, though the environment may bring one back.
            back = [
                a for a in self.env.agents if a in self._numbers and not (terminations.get(a) or truncations.get(a))
            ]
            if any(agent in observations for agent in back):
                self._begin(observations, infos, back)
            return
        values = observations, rewards, terminations, truncations
        if not observations.keys() == rewards.keys() == terminations.keys() == truncations.keys() == moves.keys():
            # Keep those who acted and those who join; drop dead agents' keys and "common".
            kept = moves.keys() | (self._numbers.keys() & set(self.env.agents))
            values = tuple({agent: value for agent, value in part.items() if agent in kept} for part in values)  # type: ignore[assignment]
        state = None
        if self._state_spec:
            state = self._state(not self.env.agents and all(terminations.get(agent) for agent in moves))
        self.store.add(moves, *values, infos, state=state, extras=self._extras, lane=self._lane)
        alive = self.store.rings.alive(self._lane)
        self._acting = [agent for agent, number in self._numbers.items() if alive[number]]
