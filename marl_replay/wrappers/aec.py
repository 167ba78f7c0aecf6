"""Recording PettingZoo's AEC API."""

from typing import Any, NoReturn

from pettingzoo.utils.wrappers import BaseWrapper

from marl_replay.schema import Agent
from marl_replay.store import Store
from marl_replay.wrappers.base import cannot_be_copied
from marl_replay.wrappers.turns import Turns


class AECRecorder(BaseWrapper):
    """Its methods are those of `Turns`. A wrapper has `__getattr__`, which would slow each read of an attribute."""

    def __init__(self, env: Any, store: Store, lane: int, agents: list[Agent]) -> None:
        super().__init__(env)
        self.store = store
        self._turns = turns = Turns(env, store, lane, agents)
        for name in ("reset", "step", "observe", "last", "set_extras"):
            setattr(self, name, getattr(turns, name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "env" and "_turns" in vars(self):
            self._turns.hold(value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise cannot_be_copied()

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        return self.env.agent_iter(max_iter)
