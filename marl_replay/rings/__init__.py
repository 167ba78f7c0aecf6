"""A store's rows and cursors, the writes that change them, and where their memory comes from."""

from marl_replay.rings.backend import Backend
from marl_replay.rings.bulk import LIFE, PROGRESS, SOURCE, Lives, Piece, write_piece
from marl_replay.rings.copying import (
    PIECE_NBYTES,
    Snapshot,
    as_bytes,
    capture,
    load_rows,
    recount,
    restore,
    set_cursors,
)
from marl_replay.rings.fast_path import ArrayFinder
from marl_replay.rings.index import agent_of, count_of, encode_index, lane_of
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
    no_episode,
    pending_dtype,
)
from marl_replay.rings.rewriting import rewrite
from marl_replay.rings.rings import Rings
from marl_replay.rings.rows import (
    CURSOR,
    ROW,
    SETTINGS,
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

__all__ = [
    "ADD",
    "AGENT_PLACES",
    "AMEND",
    "BEGIN",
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
    "SETTINGS",
    "SOURCE",
    "WORDS_PER_CURSOR",
    "ArrayFinder",
    "Backend",
    "ColumnStorage",
    "Lives",
    "PendingWrites",
    "Piece",
    "RingArrays",
    "Rings",
    "Rows",
    "Snapshot",
    "Transitions",
    "agent_of",
    "as_bytes",
    "capture",
    "count_of",
    "encode_index",
    "find_damage",
    "header_address",
    "header_at",
    "header_of",
    "lane_of",
    "load_rows",
    "no_episode",
    "pending_dtype",
    "position_of",
    "recount",
    "restore",
    "rewrite",
    "rows_between",
    "set_cursors",
    "sparse_zeros",
    "use_huge_pages",
    "write_piece",
    "write_transitions",
    "zeros",
]
