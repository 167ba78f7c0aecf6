"""For commands that play an environment: making it by its name, and finding its mistakes."""

from marl_replay.environments.making import CannotMake, import_file, make, parse_options, pettingzoo_ids
from marl_replay.environments.mistakes import close_turn, observations_outside_spaces

__all__ = [
    "CannotMake",
    "close_turn",
    "import_file",
    "make",
    "observations_outside_spaces",
    "parse_options",
    "pettingzoo_ids",
]
