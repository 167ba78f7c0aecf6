"""From the turns of an AEC environment to steps. An agent's step runs from one of its turns to its next."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import wrappers

from marl_replay.rings import Earnings, stage_turn
from marl_replay.schema import MASK, Agent, Tree, as_reward, refusal, split_mask, to_numpy
from marl_replay.store import amend, amend_reward
from marl_replay.wrappers.base import FAILED, WHOLE, Holder, Recorder

_ONLY_CHECKING = frozenset(
    [
        wrappers.AssertOutOfBoundsWrapper,
        wrappers.CaptureStdoutWrapper,
        wrappers.ClipOutOfBoundsWrapper,
        wrappers.OrderEnforcingWrapper,
        wrappers.TerminateIllegalWrapper,
    ]
)
_READ = frozenset(
    ["agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos", "last"]
)
_ARRAY = np.ndarray
_NOTHING: dict[Any, Any] = {}


def _game_of(env: Any) -> Any:
    """The layer that has the agents, rewards, flags and infos. Each wrapper above it adds a microsecond to a read."""
    while type(env) in _ONLY_CHECKING and _READ.isdisjoint(vars(env)):
        env = env.env
    return env


def _copied(observation: Any) -> Any:
    """As `copy.deepcopy`, which is slow for arrays and dicts of them."""
    if type(observation) is not dict:
        return observation.copy() if type(observation) is _ARRAY else copy.deepcopy(observation)
    twin = observation.copy()
    for key, part in observation.items():
        twin[key] = part.copy() if type(part) is _ARRAY else _copied(part)
    return twin


class Turns(Recorder, Holder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.hold(self.env)
        self._terminated: set[Agent] = set()
        self._truncated: set[Agent] = set()
        self._quiet: tuple[Any, ...] | None = None
        """`agents`, `terminations` and `truncations`, for as long as nobody has left or ended."""
        self._moves: dict[Agent, tuple[Tree, dict[str, Tree]]] = {}
        """The actions whose outcome is not complete yet, with their extras."""
        agents = len(self.store.agents)
        self._earnings = Earnings(
            since_move=np.zeros(agents), this_turn=np.zeros(agents), has_paid=np.zeros(1, np.int64)
        )
        self._shown: dict[Agent, Any] = {}
        """The observations stored since the last step. `observe` can be random, so it repeats these."""
        self._ended: dict[Agent, tuple[Tree, float]] = {}
        """Agents whose last step is stored but whose closing turn is still to come, with the final state and reward."""

    def hold(self, env: Any) -> None:
        self.env = env
        self._game = env
        self._has_own_last = getattr(env.last, "__func__", None) is not AECEnv.last
        self._is_wrapped = type(env) in _ONLY_CHECKING

    @property
    def _rewards_pay(self) -> bool:
        return bool(self._earnings.has_paid[0])

    def observe(self, agent: Agent) -> Any:
        return _copied(self._shown[agent]) if agent in self._shown else self.env.observe(agent)

    def last(self, observe: bool = True) -> Any:
        game = self._game
        agent = game.agent_selection
        if self._has_own_last or not (observe and agent in self._shown):
            return self.observe(agent) if observe else None, *self._last_without_observation()[1:]
        reward = game._cumulative_rewards[agent]  # noqa: SLF001  PettingZoo's API has this name.
        return _copied(self._shown[agent]), reward, game.terminations[agent], game.truncations[agent], game.infos[agent]

    def _last_without_observation(self) -> Any:
        return self.env.last(observe=False) if self._has_own_last else AECEnv.last(self._game, observe=False)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._attempt(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self._moves = {}
        self._shown = {}
        self._ended = {}
        self._earnings.since_move[:] = 0
        self.env.reset(seed=seed, options=options)
        self._game = _game_of(self.env)
        self._read_flags()
        self._store_turn(begin=True)
        self._note_quiet()

    def _note_quiet(self) -> None:
        game = self._game
        self._quiet = None
        if not (self._terminated or self._truncated or self._ended) and self._moves.keys() <= set(game.agents):
            self._quiet = (
                list(game.agents),
                dict.fromkeys(game.terminations, False),
                dict.fromkeys(game.truncations, False),
            )

    def _read_flags(self) -> None:
        self._terminated = self._flagged("termination", self._game.terminations)
        self._truncated = self._flagged("truncation", self._game.truncations)

    def _is_flagged(self, agent: Agent) -> bool:
        return agent in self._terminated or agent in self._truncated

    def step(self, action: Any) -> None:
        if self._blocked:
            self._check_ready()
        agent = self._game.agent_selection
        if agent in self._shown and agent not in self._terminated and agent not in self._truncated:
            lowest, stop = self._choices[agent]
            move = action if type(action) in WHOLE and lowest <= action < stop else self._copy_action(agent, action)
            self._moves[agent] = move, self._extras.get(agent, _NOTHING)
        self._blocked = FAILED
        env = self.env
        try:
            self._shown = {}
            env.step(action)
            self._game = game = _game_of(env) if self._is_wrapped else env
            try:
                is_quiet = (game.agents, game.terminations, game.truncations) == self._quiet
            except (ValueError, RuntimeError):  # A flag has several elements.
                is_quiet = False
            if not is_quiet:
                self._read_flags()
                self._store_any_turn(game)
                self._note_quiet()
            elif not self._store_quiet_turn(game):
                self._store_any_turn(game)
        except BaseException:
            self._abandon()
            raise
        self._blocked = None
        self._extras = {}

    def _store_quiet_turn(self, game: Any) -> bool:
        """`_store_any_turn` where nobody leaves or ends, if the agent whose turn it is has moved before."""
        agent = game.agent_selection
        if agent not in self._moves:
            return False
        action, extras = self._moves[agent]
        self._shown[agent] = observation = self.env.observe(agent)
        state = self._state_spec and self._state()
        shown = self._last_without_observation()[1] if self._has_own_last else game._cumulative_rewards[agent]  # noqa: SLF001
        rings = self.store.rings
        writer = rings.writer()
        with writer.in_use:
            number = self._numbers[agent]
            if not stage_turn.run(
                writer.dict_path,
                self._earnings,
                self._lane,
                number,
                action,
                extras,
                observation,
                shown,
                game.rewards,
                game.infos,
                state,
            ):
                return False
            rings.commit(writer)
        del self._moves[agent]
        return True

    def _store_any_turn(self, game: Any) -> None:
        rewards = game.rewards
        if not self._rewards_pay:
            self._earnings.has_paid[0] = any(
                r if isinstance(r, int | float) else to_numpy(r).any() for r in rewards.values()
            )
        listed = set(game.agents)
        earned = self._earnings.since_move
        for mover in self._moves:
            if mover not in listed and not self._is_flagged(mover):
                problem = f"{mover!r} left env.agents without a flag in terminations or truncations"
                if mover not in rewards:
                    raise refusal(f"{problem}, and without a closing turn, so its last move has no outcome")
                self._warn_once("left", f"{problem}. Unless it gets another turn, its last move is no step.")
            reward = as_reward(rewards.get(mover, 0), mover)
            if reward:
                earned[self._numbers[mover]] += reward
        self._store_turn(begin=False)

    def _reward_shown(self, agent: Agent) -> float | None:
        """What `last()` shows on the agent's turn, as things stand."""
        if self._game.agents and agent == self._game.agent_selection:
            shown = self._last_without_observation()[1]
        else:
            shown = getattr(self._game, "_cumulative_rewards", {}).get(agent)
        return None if shown is None else as_reward(shown, agent)

    def _reward_to_store(self, agent: Agent) -> float:
        shown = self._reward_shown(agent)
        if shown is not None and not self._rewards_pay:
            return shown
        earned = float(self._earnings.since_move[self._numbers[agent]])
        self._compare(agent, earned, shown)
        return earned

    def _settle_reward(self, agent: Agent, stored: float) -> None:
        """On its closing turn, `last()` may show an agent another reward than could be known when it ended."""
        shown = self._reward_shown(agent)
        if shown is not None and shown != stored and not self._rewards_pay and not self.store.rings.rewrite_refusal:
            amend_reward(self.store, agent, shown, self._lane)
        else:
            self._compare(agent, stored, shown)

    def _first_infos(self, seen: dict[Agent, Any]) -> Any:
        """The store's first begin settles the masks. If those come beside the observations, show it everyone's."""
        schema = self.store.rings.schema
        infos = dict(self.env.infos)
        if any(split_mask(schema.observation_spaces[agent], own)[1] is not None for agent, own in seen.items()):
            for agent in self._numbers.keys() & set(self.env.agents) - seen.keys():
                if not isinstance(schema.action_spaces[agent], spaces.Discrete):  # Then its mask's shape is known.
                    infos[agent] = {MASK: split_mask(schema.observation_spaces[agent], self.env.observe(agent))[1]}
        return infos

    def _compare(self, agent: Agent, stored: float, shown: float | None) -> None:
        if shown is not None and not math.isclose(stored, shown, rel_tol=1e-4, abs_tol=1e-5):
            self._warn_once(
                "reward",
                f"env.rewards paid {agent!r} {stored:g} since its last move, but env.last() shows {shown:g}. "
                "The first is stored.",
            )

    def _store_turn(self, begin: bool) -> None:
        """Store the steps that are now complete, and what the agent whose turn it is sees."""
        env = self.env
        game = self._game
        store = self.store
        selected = game.agent_selection if game.agents else None
        due = [agent for agent in self._moves if agent == selected or self._is_flagged(agent)]
        starts = selected in self._numbers and selected not in self._moves and not self._is_flagged(selected)
        if selected in self._ended:
            # What an ended agent sees may depend on whose turn it is. Keep what it is shown on its own.
            state, reward = self._ended.pop(selected)
            if not starts:
                self._settle_reward(selected, reward)
                self._shown[selected] = env.observe(selected)
                if self._shown[selected] is not None:
                    amend(store, selected, self._shown[selected], game.infos.get(selected), state, self._lane)
        if not (due or starts or begin):
            return
        observed = due + [selected] * starts
        seen = {agent: self._shown[agent] if agent in self._shown else env.observe(agent) for agent in observed}
        self._shown.update(seen)
        state = self._state(all_terminated=self._terminated.issuperset(seen))
        rewards = {agent: self._reward_to_store(agent) for agent in due}
        for agent in observed:
            self._earnings.since_move[self._numbers[agent]] = 0
        if begin or not self._moves:
            store.begin(
                seen, game.infos if store.rings.started else self._first_infos(seen), state=state, lane=self._lane
            )
            return
        moves = {agent: self._moves.pop(agent) for agent in due}
        store.add(
            {agent: action for agent, (action, _) in moves.items()},
            seen,
            rewards,
            {agent: agent in self._terminated for agent in due},
            {agent: agent in self._truncated for agent in due},
            game.infos,
            state=state,
            extras={agent: extras for agent, (_, extras) in moves.items() if extras},
            lane=self._lane,
        )
        self._ended.update({agent: (state, rewards[agent]) for agent in due if agent != selected})
