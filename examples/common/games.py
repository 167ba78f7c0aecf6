"""One way to step a recorded environment, whichever API it has."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pettingzoo

import marl_replay as mr
from marl_replay.environments import close_turn

Actions = Mapping[Any, Any]
"""For each agent, its action in each lane. Those of agents that are not asked are ignored, and may be missing."""


@dataclass
class Outcome:
    """How one episode went."""

    returns: dict[Any, float]
    is_summed: bool = False
    """The team's return is the sum of the agents', as in Level-Based Foraging. Otherwise it is their mean."""
    successes: set[Any] = field(default_factory=set)
    """The agents whose last info has `is_success`, or without that key, those that terminated."""
    is_cut_off: bool = False

    @property
    def team_return(self) -> float:
        return sum(self.returns.values()) / (1 if self.is_summed else len(self.returns))

    def note(self, agent: Any, reward: Any, terminated: Any, info: Any) -> None:
        self.returns[agent] += reward if type(reward) is float else np.asarray(reward).item()
        if info.get("is_success", terminated):
            self.successes.add(agent)
        else:
            self.successes.discard(agent)


class Game(abc.ABC):
    """An environment that is recorded into `store`, from `lane` on.

    Attributes:
        asked: the agents that must act now. It is empty once the episode is over.
    """

    sums_rewards = False

    def __init__(self, env: Any, store: mr.Store, lane: int) -> None:
        self.env = mr.record(env, store=store, lane=lane)
        self.agents = store.agents
        self.lane = lane
        self.asked: list[Any] = []
        self._rings = store.rings

    def reset(self, seed: int | None = None) -> None:
        self._outcome = Outcome(dict.fromkeys(self.agents, 0.0))
        self._reset(seed)

    def _reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self.asked = self.agents

    def _goes_on(self) -> bool:
        """The recorder knows the many ways in which environments say that an agent has ended."""
        return any(self._rings.alive(self.lane))

    @abc.abstractmethod
    def step(self, actions: Actions) -> None: ...

    def set_extras(self, extras: Mapping[Any, Mapping[str, Any]]) -> None:
        lane = self.lane
        self.env.set_extras({agent: {name: x[lane] for name, x in own.items()} for agent, own in extras.items()})

    def outcomes(self) -> list[Outcome]:
        """Of the present episode, one for each lane."""
        return [self._outcome]

    def render(self) -> Any:
        return self.env.render()


class ParallelGame(Game):
    def _reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self.asked = list(self.env.agents)

    def step(self, actions: Actions) -> None:
        self._step({agent: actions[agent][self.lane] for agent in self.asked})
        self.asked = list(self.env.agents) if self._goes_on() else []

    def _step(self, moves: dict[Any, Any]) -> Mapping[Any, Any]:
        observations, rewards, terminations, _, infos = self.env.step(moves)
        for agent in rewards.keys() & self._outcome.returns.keys():
            self._outcome.note(agent, rewards[agent], terminations.get(agent), (infos or {}).get(agent) or {})
        return observations


class AsynchronousGame(ParallelGame):
    """Only agents with an observation are asked. A step goes on until there is one."""

    def _reset(self, seed: int | None) -> None:
        self._go_to_next_move(self.env.reset(seed=seed)[0])

    def step(self, actions: Actions) -> None:
        self._go_to_next_move(self._step({agent: actions[agent][self.lane] for agent in self.asked}))

    def _go_to_next_move(self, observations: Mapping[Any, Any]) -> None:
        self.asked = []
        while self._goes_on():
            self.asked = [agent for agent in self.env.agents if agent in observations]
            if self.asked:
                return
            observations = self._step({})


class TurnGame(Game):
    """A step is one player's move. As for the recorder, rewards are those of `env.rewards`, if that ever pays."""

    _rewards_pay = False

    def _reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._go_to_next_move()

    def step(self, actions: Actions) -> None:
        self.env.step(actions[self.asked[0]][self.lane])
        self._go_to_next_move()

    def _go_to_next_move(self) -> None:
        for agent in self.agents:
            if reward := self.env.rewards.get(agent):
                self._rewards_pay = True
                self._outcome.note(agent, reward, False, {})
        self.asked = []
        while self.env.agents and not self.asked:
            agent = self.env.agent_selection
            _, reward, terminated, truncated, info = self.env.last(observe=False)
            self._outcome.note(agent, 0.0 if self._rewards_pay else reward, terminated, info or {})
            if terminated or truncated:
                close_turn(self.env)
            else:
                self.asked = [agent]


class SingleGame(Game):
    def step(self, actions: Actions) -> None:
        (agent,) = self.agents
        _, reward, terminated, truncated, info = self.env.step(actions[agent][self.lane])
        self._outcome.note(agent, reward, terminated, info)
        self.asked = [] if terminated or truncated else self.agents


class TupleGame(Game):
    """A Gymnasium environment whose Tuple spaces have a part for each agent. One reward for all counts once."""

    sums_rewards = True

    def step(self, actions: Actions) -> None:
        _, rewards, terminations, _, _ = self.env.step(tuple(actions[agent][self.lane] for agent in self.agents))
        self._outcome.is_summed = np.size(rewards) > 1
        for agent, reward, terminated in np.broadcast(self.agents, rewards, terminations):
            self._outcome.note(str(agent), reward, terminated, {})
        self.asked = self.agents if self._goes_on() else []


def game_of(env: Any, store: mr.Store, lane: int) -> Game:
    if isinstance(env, pettingzoo.ParallelEnv):
        return (AsynchronousGame if store.turn_based else ParallelGame)(env, store, lane)
    if isinstance(env, pettingzoo.AECEnv):
        return TurnGame(env, store, lane)
    return (SingleGame if len(store.agents) == 1 else TupleGame)(env, store, lane)
