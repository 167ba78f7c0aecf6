"""How a sampler chooses steps: uniformly, by priority, or as a user's `Selector` says."""

from marl_replay.sampling.selectors.each_pool import EachPool
from marl_replay.sampling.selectors.priority import Prioritized, Priority, importance_weights
from marl_replay.sampling.selectors.recent import Recent
from marl_replay.sampling.selectors.selection import (
    FOREIGN_INDEX,
    NO_PRIORITIES,
    Selection,
    checked_update,
    replace_at_risk,
)
from marl_replay.sampling.selectors.selector import Selector
from marl_replay.sampling.selectors.shuffled import Shuffled
from marl_replay.sampling.selectors.steps import Steps
from marl_replay.sampling.selectors.subset import Subset
from marl_replay.sampling.selectors.sum_tree import MOST as MOST_PRIORITY
from marl_replay.sampling.selectors.uniform import Uniform

__all__ = [
    "FOREIGN_INDEX",
    "MOST_PRIORITY",
    "NO_PRIORITIES",
    "EachPool",
    "Prioritized",
    "Priority",
    "Recent",
    "Selection",
    "Selector",
    "Shuffled",
    "Steps",
    "Subset",
    "Uniform",
    "checked_update",
    "importance_weights",
    "replace_at_risk",
]
