"""Recording: spaces, the layout of rows, checked writes, and the files that keep them."""

from marl_replay.store.episodes import Episode, Life
from marl_replay.store.store import Store
from marl_replay.store.views import Group

__all__ = ["Episode", "Group", "Life", "Store"]
