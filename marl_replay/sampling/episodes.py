"""Choosing whole episodes: those that have ended, and whose first step is still drawable."""

import numpy as np

from marl_replay.kernels import Integers, kernel
from marl_replay.rings import RingArrays, encode_index
from marl_replay.sampling.drawable import DrawableSteps
from marl_replay.sampling.picks import PICK, Picks
from marl_replay.sampling.randomness import RandomState, RandomStream, below
from marl_replay.sampling.spans import DrawableArrays, find_span, find_total, opens_episode, set_pick, span_of


def count_episodes(drawable: DrawableSteps) -> np.ndarray:
    """How many each pool has. As with the other functions here, that is by the cursors that the reader has noted."""
    drawable.catch_up()
    _count.run(drawable.reader.arrays, drawable.arrays)
    return drawable.totals("episodes_up_to").copy()


def require_episodes(drawable: DrawableSteps) -> None:
    drawable.require(count_episodes(drawable), "episode that has ended and is wholly held")


def list_episodes(drawable: DrawableSteps) -> list[np.ndarray]:
    """For each pool, the index of each episode's first step."""
    ends = count_episodes(drawable).cumsum()
    index = np.empty(ends[-1], np.int64)
    _list.run(drawable.arrays, index)
    return np.split(index, ends[:-1])


def draw_episodes(drawable: DrawableSteps, random: RandomStream, batch_size: int) -> Picks:
    """Their first steps, all equally likely. Call `require_episodes` first."""
    picks = np.empty((drawable.pools, batch_size), PICK)
    _draw.run(drawable.arrays, random.state, picks)
    return picks


@kernel
def _count(rings: RingArrays, drawable: DrawableArrays) -> None:
    for ring in range(len(drawable.by_ring)):
        own = drawable.by_ring[ring]
        team = ring // drawable.lanes
        own.episodes_up_to = drawable.by_ring[ring - 1].episodes_up_to if ring % drawable.rings_per_pool else 0
        if own.first_span == own.end_span:
            continue
        alive = False
        for agent in range(rings.cursors.shape[1]) if drawable.joint else range(own.agent, own.agent + 1):
            alive = alive or rings.cursors[own.lane, agent].alive != 0
        # The last episode goes on if a step taken now would not open a new one.
        last_goes_on = alive and not opens_episode(rings, drawable, team, own.lane, own.high)
        first = span_of(drawable, ring, own.first_span)
        first_is_cut = not opens_episode(rings, drawable, team, own.lane, first.start)
        own.end_episode = span_of(drawable, ring, own.end_span - 1).episode + 1 - last_goes_on
        own.episodes_up_to += max(own.end_episode - first.episode - first_is_cut, 0)


@kernel
def _draw(drawable: DrawableArrays, random: RandomState, picks: Picks) -> None:
    size = drawable.rings_per_pool
    totals = drawable.by_ring.episodes_up_to
    for pool in range(len(picks)):
        for i in range(picks.shape[1]):
            rank = below(random, totals[(pool + 1) * size - 1])
            ring = find_total(totals, pool * size, size, rank)
            episode = drawable.by_ring[ring].end_episode - (totals[ring] - rank)
            number = find_span(drawable, ring, drawable.spans.episode, episode - 1)
            number += span_of(drawable, ring, number).episode < episode
            set_pick(picks[pool, i], drawable, ring, span_of(drawable, ring, number).start)


@kernel
def _list(drawable: DrawableArrays, index: Integers) -> None:
    listed = 0
    for ring in range(len(drawable.by_ring)):
        own = drawable.by_ring[ring]
        before = drawable.by_ring[ring - 1].episodes_up_to if ring % drawable.rings_per_pool else 0
        episode = own.end_episode - (own.episodes_up_to - before)
        for number in range(own.first_span, own.end_span):
            span = span_of(drawable, ring, number)
            if span.episode == episode and episode < own.end_episode and listed < len(index):
                index[listed] = encode_index(own.agent, own.lane, span.start, drawable.agents, drawable.lanes)
                listed += 1
                episode += 1
