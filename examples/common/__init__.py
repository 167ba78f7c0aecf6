"""What the examples share, so that each holds only its algorithm.

An example has three parts: `Args`, which derives from `RunArgs`; `Agents`, which derives from `BaseAgents`; and
`main(args)`, which trains within a `Run`.
"""

from marl_replay.examples.common import needs
from marl_replay.examples.common.agents import (
    BaseAgents,
    action_count,
    alike_agents,
    bounds,
    descend,
    epsilon_greedy,
    falling_epsilon,
    legal,
    mlp,
    of_action,
    soft_update,
)
from marl_replay.examples.common.arguments import RunArgs
from marl_replay.examples.common.copies import Copies, Player
from marl_replay.examples.common.evaluation import against_random, random_player
from marl_replay.examples.common.games import Actions, Outcome
from marl_replay.examples.common.run import Run
from marl_replay.examples.common.settings import read_args
from marl_replay.examples.common.workers import collecting

__all__ = [
    "Actions",
    "BaseAgents",
    "Copies",
    "Outcome",
    "Player",
    "Run",
    "RunArgs",
    "action_count",
    "against_random",
    "alike_agents",
    "bounds",
    "collecting",
    "descend",
    "epsilon_greedy",
    "falling_epsilon",
    "legal",
    "mlp",
    "needs",
    "of_action",
    "random_player",
    "read_args",
    "soft_update",
]
