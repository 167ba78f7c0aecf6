"""Small things that every floor needs: checks of arguments, words for messages, optional imports."""

from marl_replay.common.arguments import number_between, one_of, whole_number
from marl_replay.common.optional import require
from marl_replay.common.words import names_in_words, size_in_words

__all__ = ["names_in_words", "number_between", "one_of", "require", "size_in_words", "whole_number"]
