"""Recording a parallel environment whose agents act at different times, into a turn-based store.

An agent is *asked* to act if it is given an observation, has no flag, and is in `env.agents`. Its step runs from there
to the next time that it is asked, or to its flag.
"""

from dataclasses import dataclass
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper

from marl_replay.common import names_in_words
from marl_replay.schema import Agent, Tree, as_reward, by_agent, refusal
from marl_replay.store import truncate
from marl_replay.wrappers.base import Recorder, from_reset, from_step

DURATION = "duration"


@dataclass
class Move:
    """An action whose outcome is not complete yet."""

    action: Tree
    extras: dict[str, Tree]
    reward: float = 0.0
    duration: int = 0
    """The environment's steps since."""


class AsynchronousRecorder(Recorder, BaseParallelWrapper):
    _asked: list[Agent]
    _moves: dict[Agent, Move]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        observations, infos = result = from_reset(self.env.reset(seed=seed, options=options))
        self._moves = {}
        self._ask(observations, flagged=set())
        self._begin(observations, infos)
        return result

    def _ask(self, observations: Any, flagged: set[Agent]) -> None:
        listed = set(self.env.agents) - flagged
        by_agent("observations", observations)
        self._asked = [agent for agent in self._numbers if agent in listed and observations.get(agent) is not None]

    def _begin(self, observations: Any, infos: Any) -> None:
        first = {agent: observations[agent] for agent in self._asked}
        self.store.begin(first, infos, state=self._state(), lane=self._lane)

    def step(self, actions: dict[Any, Any]) -> Any:
        self._check_ready()
        moves = {}
        for agent in self._asked:
            if by_agent("actions", actions).get(agent) is None:
                raise refusal(
                    f"action of {agent!r} is missing, though it is in env.agents and was just given an observation. "
                    "An environment must leave an agent that is not asked out of one of the two"
                )
            moves[agent] = Move(self._copy_action(agent, actions[agent]), self._extras.get(agent, {}))
        return self._attempt(self._step, actions, moves)

    def _step(self, actions: dict[Any, Any], new_moves: dict[Agent, Move]) -> Any:
        observations, rewards, terminations, truncations, infos = result = from_step(self.env.step(actions))
        self._moves.update(new_moves)
        for agent, move in self._moves.items():
            if (reward := by_agent("rewards", rewards).get(agent)) is not None:
                move.reward += as_reward(reward, agent)
            move.duration += 1
        terminated = self._flagged("termination", terminations)
        truncated = self._flagged("truncation", truncations)
        self._ask(observations, terminated | truncated)
        # With nobody listed, and nothing shown or flagged either, this may be a step at which nobody is asked.
        is_over = not self.env.agents and (observations or terminated or truncated)
        if is_over and (left := [agent for agent in self._moves if agent not in terminated | truncated]):
            problem = f"env.agents is empty, but {names_in_words(left)} has no flag in terminations or truncations"
            self._warn_once("left", f"{problem}. That counts as a truncation.")
            truncated.update(left)
        if self._moves:
            self._add(observations, terminated, truncated, infos)
        elif self._asked:  # The recorded agents were all gone.
            self._begin(observations, infos)
        return result

    def _add(self, observations: Any, terminated: set[Agent], truncated: set[Agent], infos: Any) -> None:
        # Without a final observation, a move that a time limit cuts off is no step.
        cut = [a for a in self._moves if a in truncated and a not in terminated and observations.get(a) is None]
        due = {*self._asked, *terminated, *truncated}.difference(cut)
        moves = {agent: move for agent, move in self._moves.items() if agent in due}
        if moves or self._asked:
            self.store.add(
                {agent: move.action for agent, move in moves.items()},
                {agent: observations.get(agent) for agent in (*moves, *self._asked)},
                {agent: move.reward for agent, move in moves.items()},
                {agent: agent in terminated for agent in moves},
                {agent: agent in truncated for agent in moves},
                infos,
                state=self._state(all_terminated=not self._asked and moves.keys() <= terminated),
                extras={agent: self._extras_of(move) for agent, move in moves.items()},
                lane=self._lane,
            )
        if cut:
            truncate(self.store, cut, self._lane)
        for agent in (*moves, *cut):
            del self._moves[agent]

    def _extras_of(self, move: Move) -> dict[str, Any]:
        return {DURATION: move.duration, **move.extras} if DURATION in self._extra_specs else move.extras
