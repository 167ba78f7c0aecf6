"""A store's rows and cursors, the writes that change them, and where their memory comes from."""

from marl_replay.rings.applying import apply_writes
from marl_replay.rings.backend import Backend
from marl_replay.rings.bulk import LIFE, PROGRESS, SOURCE, Lives, Piece, write_piece
from marl_replay.rings.compressed import block_size_limits, bytes_in_block
from marl_replay.rings.copying import (
    PIECE_NBYTES,
    Snapshot,
    as_bytes,
    capture,
    load_rows,
    restore,
    set_cursors,
)
from marl_replay.rings.device_columns import BLANK_ROW
from marl_replay.rings.device_writes import GivenTensor, GivenTensors
from marl_replay.rings.fast_path import (
    ArrayFinder,
    Earnings,
    VectorPath,
    stage_arrays,
    stage_dicts,
    stage_restarts,
    stage_turn,
    stage_vector_step,
    vector_path,
)
from marl_replay.rings.index import agent_of, count_of, encode_index, lane_of
from marl_replay.rings.moving import moved, on_host
from marl_replay.rings.owners import lanes_shape, split_lanes
from marl_replay.rings.pages import sparse_zeros, use_huge_pages, zeros
from marl_replay.rings.pending import (
    ADD,
    AMEND,
    BEGIN,
    CHAIN,
    CLEAR,
    END,
    RESUME,
    PendingWrites,
    field_name,
    no_episode,
    pending_dtype,
)
from marl_replay.rings.reader import Overwritten, Reader
from marl_replay.rings.repairing import lanes_of, repair, staged_writes
from marl_replay.rings.rewriting import rewrite
from marl_replay.rings.rings import Rings
from marl_replay.rings.room import Allocate
from marl_replay.rings.rows import (
    CURSOR,
    ROW,
    WORDS_PER_CURSOR,
    RingArrays,
    Rows,
    header_address,
    header_at,
    header_of,
    position_of,
    rows_between,
)
from marl_replay.rings.soundness import find_damage
from marl_replay.rings.storage import ColumnStorage
from marl_replay.rings.transitions import AGENT_PLACES, COLUMN_PLACES, Transitions, write_transitions
from marl_replay.rings.view import RingView
from marl_replay.rings.writer import ThreadWriter

__all__ = [
    "ADD",
    "AGENT_PLACES",
    "AMEND",
    "BEGIN",
    "BLANK_ROW",
    "CHAIN",
    "CLEAR",
    "COLUMN_PLACES",
    "CURSOR",
    "END",
    "LIFE",
    "PIECE_NBYTES",
    "PROGRESS",
    "RESUME",
    "ROW",
    "SOURCE",
    "WORDS_PER_CURSOR",
    "Allocate",
    "ArrayFinder",
    "Backend",
    "ColumnStorage",
    "Earnings",
    "GivenTensor",
    "GivenTensors",
    "Lives",
    "Overwritten",
    "PendingWrites",
    "Piece",
    "Reader",
    "RingArrays",
    "RingView",
    "Rings",
    "Rows",
    "Snapshot",
    "ThreadWriter",
    "Transitions",
    "VectorPath",
    "agent_of",
    "apply_writes",
    "as_bytes",
    "block_size_limits",
    "bytes_in_block",
    "capture",
    "count_of",
    "encode_index",
    "field_name",
    "find_damage",
    "header_address",
    "header_at",
    "header_of",
    "lane_of",
    "lanes_of",
    "lanes_shape",
    "load_rows",
    "moved",
    "no_episode",
    "on_host",
    "pending_dtype",
    "position_of",
    "repair",
    "restore",
    "rewrite",
    "rows_between",
    "set_cursors",
    "sparse_zeros",
    "split_lanes",
    "stage_arrays",
    "stage_dicts",
    "stage_restarts",
    "stage_turn",
    "stage_vector_step",
    "staged_writes",
    "use_huge_pages",
    "vector_path",
    "write_piece",
    "write_transitions",
    "zeros",
]
