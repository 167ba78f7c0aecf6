"""Recording PettingZoo's AEC API."""

from collections.abc import Mapping
from typing import Any, NoReturn

from pettingzoo.utils.wrappers import BaseWrapper

from marl_replay.schema import Agent
from marl_replay.store import Store
from marl_replay.wrappers.base import cannot_be_copied
from marl_replay.wrappers.turns import Turns


class AECRecorder(BaseWrapper):
    """`Turns` does the work. A wrapper has `__getattr__`, which would slow every read of an attribute there."""

    def __init__(self, env: Any, store: Store, lane: int, agents: list[Agent]) -> None:
        super().__init__(env)
        self.store = store
        self._turns = Turns(env, store, lane, agents)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise cannot_be_copied()

    def set_extras(self, extras: Mapping[Any, Any]) -> None:
        """Give the next step's extras, `{agent: {name: value}}`. Those left out are read from its infos."""
        self._turns.set_extras(extras)

    def observe(self, agent: Agent) -> Any:
        return self._turns.observe(agent)

    def last(self, observe: bool = True) -> Any:
        return self._turns.last(observe)

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        return self.env.agent_iter(max_iter)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._turns.reset(seed, options)

    def step(self, action: Any) -> None:
        self._turns.step(action)
