"""From spaces to leaves to tables, and what an environment declares."""

from marl_replay.schema.checking import LABELS, as_mask, check_action, convert, copied, refusal, scalar
from marl_replay.schema.environments import ONLY_AGENT, Description, Kind, describe, kind_of, layers, store_arguments
from marl_replay.schema.masks import mask_space, masks_from_examples
from marl_replay.schema.schema import Schema, make_schema, ring_size_for
from marl_replay.schema.spaces import MASK, Agent, DoesNotFit, Leaf, SpaceSpec, array_space
from marl_replay.schema.tables import (
    ACTED_BEFORE,
    EPISODE_NUMBER,
    HEADER,
    LARGE,
    MAX_AGE,
    OBSERVED,
    SHARED,
    WITH_OBSERVATION,
    WITH_STEP,
    Column,
    Table,
    partition,
)
from marl_replay.schema.trees import Tree, leaves_of, map_tree, to_numpy

__all__ = [
    "ACTED_BEFORE",
    "EPISODE_NUMBER",
    "HEADER",
    "LABELS",
    "LARGE",
    "MASK",
    "MAX_AGE",
    "OBSERVED",
    "ONLY_AGENT",
    "SHARED",
    "WITH_OBSERVATION",
    "WITH_STEP",
    "Agent",
    "Column",
    "Description",
    "DoesNotFit",
    "Kind",
    "Leaf",
    "Schema",
    "SpaceSpec",
    "Table",
    "Tree",
    "array_space",
    "as_mask",
    "check_action",
    "convert",
    "copied",
    "describe",
    "kind_of",
    "layers",
    "leaves_of",
    "make_schema",
    "map_tree",
    "mask_space",
    "masks_from_examples",
    "partition",
    "refusal",
    "ring_size_for",
    "scalar",
    "store_arguments",
    "to_numpy",
]
