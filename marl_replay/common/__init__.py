"""Small things that every floor needs: checks of arguments, words for messages, optional imports."""

from marl_replay.common.arguments import number_between, one_of, whole_number
from marl_replay.common.caching import cached_property
from marl_replay.common.locks import held_here, is_within_another_call, new_lock
from marl_replay.common.memory import limit_exceeded_by
from marl_replay.common.optional import lazy_names, require
from marl_replay.common.words import names_in_words, size_in_words

__all__ = [
    "cached_property",
    "held_here",
    "is_within_another_call",
    "lazy_names",
    "limit_exceeded_by",
    "names_in_words",
    "new_lock",
    "number_between",
    "one_of",
    "require",
    "size_in_words",
    "whole_number",
]
