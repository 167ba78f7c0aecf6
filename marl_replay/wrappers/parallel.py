"""Recording PettingZoo's parallel API."""

from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper

from marl_replay.common import names_in_words
from marl_replay.schema import by_agent, refusal
from marl_replay.store import add_if_steady
from marl_replay.wrappers.base import FAILED, WHOLE, Recorder, from_reset, from_step

_ADVICE = (
    "An agent that ends needs a true flag in terminations or truncations. If it is only not asked at this step, "
    "use mr.record(env, ..., turn_based=True)"
)


class ParallelRecorder(Recorder, BaseParallelWrapper):
    _acting: list[Any]
    """The agents that are alive in the store."""
    _listed: int
    """The length of `env.agents` before the next step, or 0 if that step cannot take the fast path."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        observations, infos = result = from_reset(self.env.reset(seed=seed, options=options))
        self._begin(observations, infos, self.env.agents)
        return result

    def _begin(self, observations: Any, infos: Any, agents: Any) -> None:
        by_agent("observations", observations)
        first = {agent: observations[agent] for agent in agents if agent in self._numbers and agent in observations}
        self.store.begin(first, infos, state=self._state(), lane=self._lane)
        self._note_agents()

    def _note_agents(self) -> None:
        self._acting = self._living(self._lane)
        self._listed = len(self.env.agents) if self._acting and self._state_spec is None else 0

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
        env = self.env
        try:
            observations, rewards, terminations, truncations, infos = result = from_step(env.step(actions))
            listed = len(env.agents)
            if self._listed and type(infos) is dict and (listed == self._listed or not listed):  # Nobody ends, or all.
                ending = 0 if listed else len(moves)
                step = (moves, observations, rewards, terminations, truncations, infos, self._extras, None)
                if add_if_steady(self.store, self._lane, ending, step):
                    if ending:
                        self._acting = []
                        self._listed = 0
                    self._blocked = None
                    self._extras = {}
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
        listed = self._numbers.keys() & set(self.env.agents)
        kept = moves.keys() | listed  # Those who acted and those who join, but not dead agents' keys or "common".
        terminated = self._flagged("termination", terminations, kept)
        truncated = self._flagged("truncation", truncations, kept)
        by_agent("observations", observations)
        if not moves:  # The recorded agents are all gone, though the environment may bring one back.
            back = listed - terminated - truncated
            if any(agent in observations for agent in back):
                self._begin(observations, infos, back)
            return
        unflagged = [agent for agent in moves if agent not in terminated and agent not in truncated]
        if left := [agent for agent in unflagged if agent not in listed]:
            self._warn_once("left", f"{names_in_words(left)} left env.agents without a flag. {_ADVICE}.")
            truncated.update(left)
        if unseen := [agent for agent in unflagged if observations.get(agent) is None]:
            raise refusal(f"observation of {names_in_words(unseen)} is missing, though the agent is alive. {_ADVICE}")

        self.store.add(
            moves,
            {agent: observation for agent, observation in observations.items() if agent in kept},
            {agent: reward for agent, reward in by_agent("rewards", rewards).items() if agent in kept},
            dict.fromkeys(terminated, True),
            dict.fromkeys(truncated, True),
            infos,
            state=self._state(all_terminated=kept <= terminated),
            extras=self._extras,
            lane=self._lane,
        )
        self._note_agents()
