"""What a sampler returns: named arrays, and what can be done with them. It knows no store."""

from marl_replay.batch.arrays import concatenate, is_tensor, lacks_float64, like, take, where, zeroed
from marl_replay.batch.batch import Batch, values_of
from marl_replay.batch.block import BlockLayout
from marl_replay.batch.device import Device
from marl_replay.batch.fields import BURN_IN, FIELDS, NO_STEP
from marl_replay.batch.handover import Handover
from marl_replay.batch.joining import check_joinable
from marl_replay.batch.layout import BatchLayout, Member
from marl_replay.batch.moving import to_device
from marl_replay.batch.normalizing import Normalize
from marl_replay.batch.orders import Orders
from marl_replay.batch.packed import Packed
from marl_replay.batch.recycling import recycled_empty
from marl_replay.batch.returns import gae, lambda_return
from marl_replay.batch.streams import StreamOrder
from marl_replay.batch.tensordict import as_team_windows
from marl_replay.batch.values import ByAgent, FieldValues
from marl_replay.batch.vectors import flatten

__all__ = [
    "BURN_IN",
    "FIELDS",
    "NO_STEP",
    "Batch",
    "BatchLayout",
    "BlockLayout",
    "ByAgent",
    "Device",
    "FieldValues",
    "Handover",
    "Member",
    "Normalize",
    "Orders",
    "Packed",
    "StreamOrder",
    "as_team_windows",
    "check_joinable",
    "concatenate",
    "flatten",
    "gae",
    "is_tensor",
    "lacks_float64",
    "lambda_return",
    "like",
    "recycled_empty",
    "take",
    "to_device",
    "values_of",
    "where",
    "zeroed",
]
