"""`Store.extend`: copying whole episodes from another store, or from `Episode` objects."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from marl_replay.common import names_in_words
from marl_replay.files import scratch_for
from marl_replay.rings import END, LIFE, ROW, Lives, Reader, Rings, ThreadWriter, moved
from marl_replay.schema import LABELS, MASK, Agent, Schema, SpaceSpec, Tree, convert, copied, map_tree, refusal
from marl_replay.store.bulk.fitting import fitted
from marl_replay.store.bulk.placing import Placement, place
from marl_replay.store.bulk.writing import OBSERVED, Leaves, Source, Values, Wanted, check_lives, specs_of, write_lives
from marl_replay.store.episodes import Episode, Life, held_lives

_CALLER = 4


def extend(rings: Rings, source: Rings | Iterable[Episode], fill: Mapping[str, Tree] | None) -> int:
    """See `Store.extend`."""
    fill = _checked_fill(rings.schema, fill)
    if not isinstance(source, Rings):
        episodes = _listed(source)  # The user's iterator runs before any lane is kept.
        with _keeping_free_lanes(rings):
            return _from_episodes(rings, episodes, fill)
    other = moved(rings, None) if source.identity == rings.identity else source
    # Always in the same order, so that two stores can be extended with each other at the same time.
    if rings.identity < other.identity:
        with _keeping_free_lanes(rings), _standing_still(other) as reader:
            return _from_store(rings, reader, fill)
    with _standing_still(other) as reader, _keeping_free_lanes(rings):
        return _from_store(rings, reader, fill)


@contextlib.contextmanager
def _standing_still(rings: Rings) -> Iterator[Reader]:
    """The source's writers wait. If it has writers that this process cannot hold up, it reads a copy."""
    reader = Reader(rings)
    lanes = np.arange(rings.schema.lanes)
    with reader.lock, contextlib.ExitStack() as stack:
        if rings.may_write:
            stack.enter_context(rings.keeping(lanes))
        elif not stack.enter_context(rings.backend.without_writers()) or (rings.lanes["sequence"] % 2).any():
            stack.enter_context(reader.detached(scratch_for(rings, None)))
            reader.recount(lanes)
        reader.refresh()
        yield reader


@contextlib.contextmanager
def _keeping_free_lanes(rings: Rings) -> Iterator[None]:
    """Those without an open life. Other lanes' writers go on."""
    rings.writer()
    with rings.keeping_first_write(), rings.keeping(np.flatnonzero(~rings.cursors["alive"].any(1))):
        yield


def _from_store(rings: Rings, other: Reader, fill: dict[str, Tree]) -> int:
    _check_turns(rings.schema, other.schema.turn_based)
    lives = held_lives(other)
    numbers = [_number_of(rings.schema, agent) for agent in other.schema.agents]
    lives["agent"] = np.array(numbers)[lives["agent"]]
    specs = zip(other.schema.agents, other.schema.specs["mask"], strict=True)
    masks = {agent: spec.build(spec.blank((1,))) for agent, spec in specs if spec}
    steps = _copy(rings, lives, masks, lambda schema: _StoreSource(schema, other, fill))
    held = int(other.cursors["steps_held"][:, 0].sum())
    if steps < held:
        problem = "The source has episodes whose start is overwritten or cleared"
        warnings.warn(f"{problem}. They were left out: {held - steps} of its {held} steps.", stacklevel=_CALLER)
    return steps


def _from_episodes(rings: Rings, episodes: list[Episode], fill: dict[str, Tree]) -> int:
    schema = rings.schema
    by_agent: dict[int, list[Life]] = {}
    rows = [0] * len(schema.agents)
    entries = []
    for number, episode in enumerate(episodes):
        _check_turns(schema, episode.turn_based)
        earliest: dict[int, int] = {}
        for life in sorted(filter(len, episode.lives), key=lambda life: life.start):
            agent = _number_of(schema, life.agent)
            if life.start < earliest.get(agent, life.start):
                raise refusal(f"Two lives of {life.agent!r} overlap in episode {number}, final observations included")
            earliest[agent] = life.start + len(life) + 1
            entries.append((number, agent, life.start, len(life), rows[agent], bool(life.terminated)))
            rows[agent] += len(life)
            by_agent.setdefault(agent, []).append(life)
    masks = {life.agent: life.action_mask for own in by_agent.values() for life in own if life.action_mask is not None}
    return _copy(rings, np.array(entries, LIFE), masks, lambda schema: _EpisodeSource(schema, by_agent, fill))


def _copy(rings: Rings, lives: Lives, masks: Mapping[Agent, Tree], source_for: Callable[[Schema], Source]) -> int:
    """`masks` are like those of the lives, with one leading axis. Keep the free lanes."""
    if not len(lives):
        return 0
    free_lanes = np.flatnonzero(rings.kept_here() & ~rings.cursors["alive"].any(1))
    if not len(free_lanes):
        raise refusal("Every lane has an open episode, so there is none to copy into. End one with store.end(lane=)")
    with rings.beginning(lambda: rings.schema.masks_like(masks, lead=1)) as writer:
        schema = rings.schema
        if lost := [agent for agent in masks if agent not in schema.info_masks]:
            raise refusal(f"The source has an {MASK} of {names_in_words(lost)}, but the store's first begin had none")
        source = source_for(schema)
        rows_written = rings.cursors["head"][free_lanes].sum(1)
        placement = place(lives, len(schema.agents), schema.turn_based, free_lanes, rows_written)
        check_lives(schema, placement, source)
        return _write(rings, writer, placement, source)


def _write(rings: Rings, writer: ThreadWriter, placement: Placement, source: Source) -> int:
    schema = rings.schema
    if placement.most_rows > schema.ring_size and not rings.sends_writes:
        sizes = f"it needs a capacity of {placement.most_rows * schema.lanes}, but the store has {schema.capacity}"
        warnings.warn(f"The copy overwrites its own oldest episodes: {sizes}.", stacklevel=_CALLER + 2)
    lanes = np.unique(placement.lanes)
    before = rings.cursors["steps_ever"][lanes, 0].sum()
    try:
        write_lives(rings, writer, placement, source)
    except BaseException:
        for lane in lanes.tolist():
            if any(rings.alive(lane)) and not rings.backend.refusal:
                rings.commit_without_values(END, np.array([lane]))
        raise
    return int(rings.cursors["steps_ever"][lanes, 0].sum() - before)


def _listed(source: Any) -> list[Episode]:
    episodes = list(source) if isinstance(source, Iterable) else [source]
    for episode in episodes:
        if not isinstance(episode, Episode):
            found = f"{'an iterable with ' * (episode is not source)}a {type(episode).__name__}"
            raise TypeError(f"extend takes one Store, or an iterable of mr.Episode, but got {found}.")
    return episodes


def _checked_fill(schema: Schema, fill: Mapping[str, Tree] | None) -> dict[str, Tree]:
    if not isinstance(fill, Mapping | None):
        raise refusal(f"fill must be a dict by the name of an extra, but is a {type(fill).__name__}")
    if undeclared := [name for name in fill or () if name not in schema.extras]:
        raise refusal(f"fill names {names_in_words(undeclared)}, which the store does not declare as an extra")
    return {name: copied(SpaceSpec(schema.extras[name]), x, f"fill[{name!r}]", ()) for name, x in (fill or {}).items()}


def _check_turns(schema: Schema, turn_based: bool | None) -> None:
    if turn_based not in (None, schema.turn_based):
        raise refusal(f"These episodes are from a store with turn_based={turn_based}, unlike this one")


def _number_of(schema: Schema, agent: Agent) -> int:
    if agent not in schema.numbers:
        raise refusal(f"The source has {agent!r}, but the store's agents are {names_in_words(schema.agents)}")
    return schema.numbers[agent]


def _completed(schema: Schema, agent: Agent, kind: str, tree: Tree, fill: dict[str, Tree], rows: int) -> Tree:
    """What the source has of one kind of field, as the store declares it."""
    if kind == "state" and tree is None:
        raise refusal(f"state of {agent!r} is missing in the source, though the store has a state_space")
    if kind != "extras":
        return tree
    extras = {name: tree[name] for name in schema.extras if name in (tree or ())}
    for name in schema.extras.keys() - extras.keys():
        if name not in fill:
            raise refusal(f"The source lacks the extra {name!r} of {agent!r}. Give a value: fill={{{name!r}: ...}}")
        extras[name] = map_tree(lambda leaf: np.broadcast_to(leaf, (rows, *leaf.shape)), fill[name])
    return extras


class _StoreSource:
    """An agent's rows are those that it holds, lane after lane."""

    def __init__(self, schema: Schema, other: Reader, fill: dict[str, Tree]) -> None:
        self._schema = schema
        self._other = other
        self._fill = fill

    def __call__(self, all_wanted: list[Wanted]) -> list[Values]:
        all_values = []
        for wanted in all_wanted:
            final_rows = wanted.ended["row"] + wanted.ended["steps"]
            rows = self._read(wanted, np.arange(wanted.start, wanted.stop), is_final=False)
            all_values.append(Values(rows, self._read(wanted, final_rows, is_final=True)))
        return all_values

    def _read(self, wanted: Wanted, positions: np.ndarray, is_final: bool) -> Leaves:
        other = self._other
        agent = self._schema.agents[wanted.agent]
        number = other.schema.numbers[agent]
        ends = other.rows_held[:, number].cumsum()
        rows = np.empty(len(positions), ROW)
        rows["agent"] = number
        rows["lane"] = lanes = ends.searchsorted(positions, side="right")
        rows["count"] = positions + (other.cursors["head"][:, number] - ends)[lanes]
        leaves = {}
        for kind, spec in specs_of(self._schema, wanted.agent).items():
            if kind in OBSERVED or not is_final:
                tree = other.headers(rows)["reward"] if kind == "reward" else other.read(kind, number, rows)
                tree = _completed(self._schema, agent, kind, tree, self._fill, len(rows))
                is_used = None if is_final else wanted.is_step
                leaves[kind] = fitted(spec, tree, LABELS.get(kind, kind), agent, len(rows), is_used)
        return leaves


class _EpisodeSource:
    """An agent's rows are the steps of its lives, end to end."""

    def __init__(self, schema: Schema, by_agent: dict[int, list[Life]], fill: dict[str, Tree]) -> None:
        self._values = {agent: self._joined(schema, agent, lives, fill) for agent, lives in by_agent.items()}
        self._ends = {agent: np.cumsum([len(life) for life in lives]) for agent, lives in by_agent.items()}

    @staticmethod
    def _joined(schema: Schema, number: int, lives: list[Life], fill: dict[str, Tree]) -> Values:
        agent = schema.agents[number]
        values = Values({}, {})
        for kind, spec in specs_of(schema, number).items():
            by_life = []
            for life in lives:
                rows = len(life) + (kind in OBSERVED)
                tree = _completed(schema, agent, kind, getattr(life, MASK if kind == "mask" else kind), fill, rows)
                by_life.append(convert(spec, tree, LABELS.get(kind, kind), (agent,), (rows,)))
            by_leaf = list(zip(*by_life, strict=True))
            steps = slice(-1 if kind in OBSERVED else None)
            values.rows[kind] = [np.concatenate([array[steps] for array in arrays]) for arrays in by_leaf]
            if kind in OBSERVED:
                values.finals[kind] = [np.concatenate([array[-1:] for array in arrays]) for arrays in by_leaf]
        return values

    def __call__(self, all_wanted: list[Wanted]) -> list[Values]:
        all_values = []
        for wanted in all_wanted:
            own = self._values[wanted.agent]
            ended = self._ends[wanted.agent].searchsorted(wanted.ended["row"], side="right")
            rows = {kind: [leaf[wanted.start : wanted.stop] for leaf in leaves] for kind, leaves in own.rows.items()}
            finals = {kind: [leaf[ended] for leaf in leaves] for kind, leaves in own.finals.items()}
            all_values.append(Values(rows, finals))
        return all_values
