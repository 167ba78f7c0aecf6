"""To and from Minari: one dataset per agent, one Minari episode per life.

What Minari has no place for goes into each episode's infos, one entry per observation: `episode` and `step`
(where the life stands among the other agents'), `action_mask`, `state` and `extras`. The last two are stored by
leaf, and the dataset's metadata has their spaces and the agent's name.
"""

import json
import re
import shutil
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from tqdm import tqdm

from marl_replay.common import require, whole_number
from marl_replay.files import discard_on_disk, name_from_json, name_to_json, space_from_json, space_to_json
from marl_replay.schema import MASK, Agent, Schema, SpaceSpec, Tree, map_tree
from marl_replay.store import Episode, Life, Store

_KEY = "marl_replay"
_NBYTES_AT_ONCE = 1 << 26
_BESIDE = {"state": "state", "extras": "extras", "mask": MASK}  # Kind of field -> its name in a life and in infos.


def to_minari(store: Store, name: str, *, version: int = 0) -> dict[Any, Any]:
    """Write the store's whole episodes, without loss, as the local datasets `name/<agent>-v<version>`.

    They go to Minari's own folder, which `MINARI_DATASETS_PATH` sets (an absolute path). It needs the extra `minari`.

    Returns:
        Each agent's dataset.

    Raises:
        ValueError: no episode has ended and is wholly held.
        FileExistsError: one of the datasets exists.

    Examples:
        >>> from marl_replay.export import to_minari
        >>> store.end()
        >>> datasets = to_minari(store, "example")
        >>> datasets["a"].id, datasets["a"].total_steps
        ('example/a-v0', 3)
    """
    minari = require("minari", "minari")
    schema = store.rings.schema
    ids = _dataset_ids(store.agents, name, whole_number("version", version, 0))
    _check_keys(schema)
    if next(store.episodes(), None) is None:
        raise ValueError("The store has no episode that has ended and is wholly held, so there is nothing to export.")
    folder = require("minari.storage", "minari").get_dataset_path
    if taken := [dataset for dataset in ids.values() if folder(dataset).exists()]:
        raise FileExistsError(f"The Minari dataset {taken[0]} exists. Choose another name or version.")
    new_folders = {place for own in ids.values() for place in (folder(own), *folder(own).parents) if not place.exists()}
    datasets, notes = {}, {}
    for number, agent in enumerate(store.agents):
        beside = {
            key: space_to_json(spec.space) for kind, key in _BESIDE.items() if (spec := schema.specs[kind][number])
        }
        own = {"observation": store.observation_spaces[agent], "action": store.action_spaces[agent]}
        exact = {key: space_to_json(space) for key, space in own.items()}
        notes[agent] = {"agent": name_to_json(agent), "turn_based": store.turn_based, "spaces": beside | exact}
    try:
        for agent, dataset_id in ids.items():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # About authors and environments, which a store lacks.
                datasets[agent] = minari.create_dataset_from_buffers(
                    dataset_id,
                    [],
                    observation_space=store.observation_spaces[agent],
                    action_space=store.action_spaces[agent],
                    jpeg_encoding=False,
                )
            datasets[agent].storage.update_metadata({_KEY: json.dumps(notes[agent])})
        _write_episodes(store, datasets)
    except BaseException:
        for place in new_folders:
            shutil.rmtree(place, ignore_errors=True)
        raise
    return {agent: minari.load_dataset(dataset_id) for agent, dataset_id in ids.items()}


def _check_keys(schema: Schema) -> None:
    """A Dict's keys become the names of HDF5 groups."""

    def check(space: spaces.Space, whose: str) -> None:
        for key in space.spaces if isinstance(space, spaces.Dict) else ():
            if not isinstance(key, str) or not re.fullmatch(r"(?!\.$)[^/\0\ud800-\udfff]+", key):
                raise ValueError(f"The {whose} has the key {key!r}, but Minari needs text without a /. Rename it.")
        for part in space.values() if isinstance(space, spaces.Dict) else getattr(space, "spaces", ()):
            check(part, whose)

    for agent in schema.agents:
        check(schema.observation_spaces[agent], f"observation space of {agent!r}")
        check(schema.action_spaces[agent], f"action space of {agent!r}")


def _dataset_ids(agents: list[Any], name: str, version: int) -> dict[Any, str]:
    if not re.fullmatch(r"[-\w]{2,}(/[-\w]+)*", name, re.ASCII):
        raise ValueError(f"name must be two or more letters, digits, - and _, with / between parts, but is {name!r}.")
    labels = [re.sub(r"\W+", "_", str(agent), flags=re.ASCII).strip("_")[:60] for agent in agents]
    if not all(labels) or len({label.lower() for label in labels}) < len(labels):
        labels = [f"{number}_{label}" for number, label in enumerate(labels)]
    return {agent: f"{name}/{label}-v{version}" for agent, label in zip(agents, labels, strict=True)}


def _write_episodes(store: Store, datasets: dict[Any, Any]) -> None:
    make = require("minari.data_collector", "minari").EpisodeBuffer
    schema = store.rings.schema
    waiting: dict[Any, list[Any]] = {agent: [] for agent in datasets}
    nbytes = 0
    row_size = schema.row_nbytes // len(datasets)

    def flush() -> None:
        for agent, buffers in waiting.items():
            if buffers:
                datasets[agent].update_dataset_from_buffer(buffers)
                buffers.clear()

    for number, episode in enumerate(store.episodes()):
        for life in episode.lives:
            rows, last = len(life) + 1, np.arange(len(life)) == len(life) - 1
            infos: dict[str, Any] = {"episode": np.full(rows, number), "step": life.start + np.arange(rows)}
            for kind, key in _BESIDE.items():
                if spec := schema.specs[kind][schema.numbers[life.agent]]:
                    # Extras belong to steps. Like Minari's own infos, they follow a first entry for the reset.
                    leaves = spec.convert(getattr(life, key), (rows - (key == "extras"),))
                    leaves = [np.concatenate([np.zeros_like(x[: rows - len(x)]), x]) for x in leaves]
                    infos[key] = leaves[0] if spec.is_leaf else dict(zip(_leaf_names(spec), leaves, strict=True))
            ends = {"terminations": last & life.terminated, "truncations": last & life.truncated}
            waiting[life.agent].append(
                make(observations=life.obs, actions=life.action, rewards=life.reward, infos=infos, **ends)
            )
            nbytes += rows * row_size
        if nbytes > _NBYTES_AT_ONCE:
            flush()
            nbytes = 0
    flush()


def _leaf_names(spec: SpaceSpec) -> list[str]:
    names = [re.sub(r"[^\w.]", "_", ".".join(map(str, leaf.path))) for leaf in spec.leaves]
    return names if len(set(names) - {"", "."}) == len(names) else [f"{i}.{name}" for i, name in enumerate(names)]


def is_exported(dataset: Any) -> bool:
    """Whether `to_minari` wrote this dataset."""
    return _KEY in dataset.storage.metadata


def from_minari(
    datasets: Mapping[Any, Any] | Iterable[Any] | str,
    capacity: float | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> Store:
    """A one-lane store with the episodes of Minari datasets, each given as an object or a local id.

    In datasets from elsewhere, the agents' episodes of equal number are taken to start together, and one that has no
    end flag counts as truncated. It needs the extra `minari`.

    Args:
        datasets: `{agent: dataset}`, a list of those that `to_minari` wrote, or one dataset.
        capacity: by default just enough.
        progress: show a bar on a terminal.
        **options: those of `Store`. The `extras` that they declare are read from the episodes' infos, and so is
            "state" if they have a `state_space`.

    Examples:
        >>> from marl_replay.export import from_minari, to_minari
        >>> store.end()
        >>> datasets = to_minari(store, "round-trip")
        >>> again = from_minari("round-trip/b-v0")
        >>> again.agents, len(again)
        (['b'], 3)
    """
    minari = require("minari", "minari")
    if not isinstance(options.get("extras") or {}, Mapping):
        raise ValueError(f"extras must be a dict from name to space, but is {options['extras']!r}.")
    listed: Any = [datasets] if isinstance(datasets, str | minari.MinariDataset) else datasets
    sources: dict[Any, _Source] = {}
    for position, entry in enumerate(listed):
        dataset = listed[entry] if isinstance(listed, Mapping) else entry
        dataset = minari.load_dataset(dataset) if isinstance(dataset, str) else dataset
        source = _Source(dataset, list(options.get("extras") or ()), options.get("state_space") is not None)
        own_name = name_from_json(source.notes["agent"]) if source.notes else f"agent_{position}"
        agent = entry if isinstance(listed, Mapping) else own_name
        if agent in sources:
            raise ValueError(f"Two of these datasets are of {agent!r}. Read them one by one, and join with extend.")
        sources[agent] = source
    if not sources:
        raise ValueError("from_minari needs at least one dataset.")
    first = next(iter(sources.values()))
    own_extras = dict(first.specs["extras"].space.items()) if "extras" in first.specs else {}  # type: ignore[attr-defined]
    options["extras"] = own_extras | dict(options.get("extras") or {})
    if options.get("state_space") is None and "state" in first.specs:
        options["state_space"] = first.specs["state"].space
    options.setdefault("turn_based", bool(first.notes.get("turn_based")))
    if capacity is None:
        capacity = max(_rows_needed(sources), 2)
    store = Store(
        {agent: source.specs["observation"].space for agent, source in sources.items()},
        {agent: source.specs["action"].space for agent, source in sources.items()},
        capacity,
        **options,
    )
    try:
        _read_episodes(store, sources, progress)
    except BaseException:
        discard_on_disk(store.rings)
        raise
    return store


def _read_episodes(store: Store, sources: dict[Any, "_Source"], progress: bool) -> None:
    numbers = sorted({number for source in sources.values() for number in source.episodes})
    waiting = []
    nbytes = 0
    for number in tqdm(numbers, unit="episode", disable=None if progress else True):
        lives = tuple(life for agent, source in sources.items() for life in source.lives(agent, number))
        waiting.append(Episode(0, lives))
        nbytes += sum(map(len, lives)) * store.rings.schema.row_nbytes // len(sources)
        if nbytes > _NBYTES_AT_ONCE or number == numbers[-1]:
            store.extend(waiting)
            waiting = []
            nbytes = 0


class _Source:
    """One agent's dataset. `extras` and `has_state` say what the caller wants from its infos."""

    def __init__(self, dataset: Any, extras: list[str], has_state: bool) -> None:
        self.dataset = dataset
        self._extras = extras
        self._has_state = has_state
        self.notes = json.loads(dataset.storage.metadata.get(_KEY, "{}"))
        self.specs = {"observation": SpaceSpec(dataset.observation_space), "action": SpaceSpec(dataset.action_space)}
        self.specs.update(
            {key: SpaceSpec(space_from_json(space)) for key, space in self.notes.get("spaces", {}).items()}
        )
        self.episodes: dict[int, list[int]] = {}
        """For each of the store's episodes, the positions of its lives in the dataset."""
        self.ends: dict[int, int] = {}
        for position, episode in enumerate(dataset.iterate_episodes()):
            number, start = self._place(episode, position)
            self.episodes.setdefault(number, []).append(position)
            self.ends[number] = max(self.ends.get(number, 0), start + len(episode.rewards) + 1)

    def _place(self, episode: Any, position: int) -> tuple[int, int]:
        return (int(episode.infos["episode"][0]), int(episode.infos["step"][0])) if self.notes else (position, 0)

    def lives(self, agent: Agent, number: int) -> Iterable[Life]:
        for position in self.episodes.get(number, ()):
            episode, beside = self.dataset[position], dict.fromkeys(_BESIDE.values())
            infos, steps = episode.infos or {}, len(episode.rewards)
            for key in beside.keys() & self.specs.keys():
                spec = self.specs[key]
                beside[key] = infos[key] if spec.is_leaf else spec.build(infos[key][n] for n in _leaf_names(spec))
            has_own_mask = isinstance(episode.observations, dict) and MASK in episode.observations
            if not self.notes and not has_own_mask and isinstance(self.specs["action"].space, spaces.Discrete):
                beside[MASK] = infos.get(MASK) if len(infos.get(MASK, ())) == steps + 1 else None
            for name in self._extras:
                if name not in (own := beside["extras"] or {}):
                    beside["extras"] = own | {name: _from_infos(infos, name, agent, steps, has_first=False)}
            if beside["extras"] is not None:
                beside["extras"] = map_tree(lambda values: values[1:], beside["extras"])
            if self._has_state and beside["state"] is None:
                beside["state"] = _from_infos(infos, "state", agent, steps, has_first=True)
            lengths: set[int] = set()
            map_tree(lambda seen: lengths.add(len(seen) - 1), episode.observations)  # noqa: B023
            map_tree(lambda done: lengths.add(len(done)), episode.actions)  # noqa: B023
            if lengths != {steps} or np.logical_or(episode.terminations, episode.truncations)[:-1].any():
                raise ValueError(
                    f"Episode {position} of {agent!r} is not one life of {steps} steps and {steps + 1} observations."
                )
            if steps:
                start, terminated = self._place(episode, position)[1], bool(episode.terminations[-1])
                yield Life(agent, start, episode.observations, episode.actions, episode.rewards, terminated, **beside)


def _from_infos(infos: Mapping[str, Any], name: str, agent: Agent, steps: int, has_first: bool) -> Tree:
    """An entry for each observation. Unless it `has_first`, that of the reset may be missing, and is never read."""
    if name not in infos:
        raise ValueError(f"The infos of {agent!r} have no {name!r}, only {list(infos)}.")

    def by_observation(values: Any) -> np.ndarray:
        values = np.atleast_1d(values)
        if len(values) == steps and not has_first:
            return np.concatenate([values[:1], values])
        if len(values) != steps + 1:
            raise ValueError(
                f"The info {name!r} of {agent!r} has {len(values)} entries in an episode of {steps} steps."
            )
        return values

    return map_tree(by_observation, infos[name])


def _rows_needed(sources: dict[Any, _Source]) -> int:
    numbers = {number for source in sources.values() for number in source.ends}
    return sum(max(source.ends.get(number, 0) for source in sources.values()) for number in numbers)
