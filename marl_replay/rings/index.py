"""`batch.index`: a row's agent, lane and count as one integer.

`agents` and `lanes` are how many the store has. These work on integers, arrays and tensors, and in kernels.
"""

from typing import Any

from marl_replay.kernels import shared_helper


@shared_helper
def encode_index(agent: Any, lane: Any, count: Any, agents: int, lanes: int) -> Any:
    return (count * agents + agent) * lanes + lane


@shared_helper
def lane_of(index: Any, lanes: int) -> Any:
    return index % lanes


@shared_helper
def agent_of(index: Any, agents: int, lanes: int) -> Any:
    return index // lanes % agents


@shared_helper
def count_of(index: Any, agents: int, lanes: int) -> Any:
    return index // (lanes * agents)
