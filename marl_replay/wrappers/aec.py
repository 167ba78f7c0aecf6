"""Recording PettingZoo's AEC API. An agent's step runs from one of its turns to its next."""

import copy
from dataclasses import dataclass
from typing import Any

from pettingzoo.utils.wrappers import BaseWrapper

from marl_replay.schema import Agent, Tree, refusal, scalar
from marl_replay.store import amend
from marl_replay.wrappers.base import Recorder


@dataclass
class _Move:
    """An action whose outcome is not complete yet."""

    action: Tree
    extras: dict[str, Tree]
    reward: float = 0.0


class AECRecorder(Recorder, BaseWrapper):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._moves: dict[Agent, _Move] = {}
        self._shown: dict[Agent, Any] = {}
        """The observations stored since the last step. `observe` can be random, so it repeats these."""
        self._ended: dict[Agent, Tree] = {}
        """Agents whose last step is stored but whose closing turn is still to come, with the final state."""

    def observe(self, agent: Agent) -> Any:
        return copy.deepcopy(self._shown[agent]) if agent in self._shown else self.env.observe(agent)

    def last(self, observe: bool = True) -> Any:
        return self.observe(self.env.agent_selection) if observe else None, *self.env.last(observe=False)[1:]

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        return self.env.agent_iter(max_iter)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self._moves = {}
        self._shown = {}
        self._ended = {}
        self.env.reset(seed=seed, options=options)
        self._store_turn(begin=True)

    def _is_flagged(self, agent: Agent) -> bool:
        return bool(self.env.terminations.get(agent) or self.env.truncations.get(agent))

    def step(self, action: Any) -> None:
        self._check_ready()
        agent = self.env.agent_selection
        if agent in self._shown and not self._is_flagged(agent):
            self._moves[agent] = _Move(self._copy_action(agent, action), self._extras.get(agent, {}))
        self._attempt(self._step, action)

    def _step(self, action: Any) -> None:
        self._shown = {}
        self.env.step(action)
        rewards = self.env.rewards
        for mover, move in self._moves.items():
            if mover not in rewards and mover not in self.env.agents:
                raise refusal(f"{mover!r} left without a flag or a closing turn, so its last move has no outcome")
            reward = rewards.get(mover, 0)
            move.reward += reward if type(reward) in (int, float) else float(scalar(float, reward, "reward", (mover,)))
        self._store_turn(begin=False)

    def _store_turn(self, begin: bool) -> None:
        """Store the steps that are now complete, and what the agent whose turn it is sees."""
        env = self.env
        store = self.store
        selected = env.agent_selection if env.agents else None
        due = [agent for agent in self._moves if agent == selected or self._is_flagged(agent)]
        starts = selected in self._numbers and selected not in self._moves and not self._is_flagged(selected)
        if selected in self._ended:
            # What an ended agent sees may depend on whose turn it is. Keep what it is shown on its own.
            state = self._ended.pop(selected)
            if not starts:
                self._shown[selected] = env.observe(selected)
                amend(store, selected, self._shown[selected], env.infos.get(selected), state, self._lane)
        if not (due or starts or begin):
            return
        seen = {agent: env.observe(agent) for agent in due + [selected] * starts}
        self._shown.update(seen)
        state = self._state_spec and self._state(all(env.terminations.get(agent) for agent in env.agents))
        if begin or not self._moves:
            store.begin(seen, env.infos, state=state, lane=self._lane)
            return
        moves = {agent: self._moves.pop(agent) for agent in due}
        store.add(
            {agent: move.action for agent, move in moves.items()},
            seen,
            {agent: move.reward for agent, move in moves.items()},
            {agent: env.terminations.get(agent) for agent in due},
            {agent: env.truncations.get(agent) for agent in due},
            env.infos,
            state=state,
            extras={agent: move.extras for agent, move in moves.items() if move.extras},
            lane=self._lane,
        )
        self._ended.update({agent: state for agent in due if agent != selected})
