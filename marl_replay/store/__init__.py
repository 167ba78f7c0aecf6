"""The public store: `begin` and `add`, its views, and its episodes."""

from marl_replay.store.episodes import Episode, Life, ended_lives
from marl_replay.store.from_dicts import Step
from marl_replay.store.scanning import held_steps
from marl_replay.store.special_writes import (
    add_chained,
    add_episodes,
    add_if_steady,
    add_to_lanes,
    amend,
    amend_reward,
    truncate,
)
from marl_replay.store.store import PathLike, Store
from marl_replay.store.transitions import Input, TransitionWriter
from marl_replay.store.vector_steps import VectorSteps
from marl_replay.store.views import Group, field_view, header_view

__all__ = [
    "Episode",
    "Group",
    "Input",
    "Life",
    "PathLike",
    "Step",
    "Store",
    "TransitionWriter",
    "VectorSteps",
    "add_chained",
    "add_episodes",
    "add_if_steady",
    "add_to_lanes",
    "amend",
    "amend_reward",
    "ended_lives",
    "field_view",
    "header_view",
    "held_steps",
    "truncate",
]
