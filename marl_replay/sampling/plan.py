"""Turns a sampler's options into a batch's form, and into the lists of copies that the kernels follow."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_replay._native import number_code
from marl_replay._util import names_in_words
from marl_replay.sampling import gather, large
from marl_replay.sampling.form import Form, Per, Sheet
from marl_replay.sampling.options import Options
from marl_replay.store import rows
from marl_replay.store.core import Core
from marl_replay.store.layout import LARGE, MASK, Column, Table, partition
from marl_replay.store.spaces import Spec

_MOST_PREFETCHED = 768  # Bytes on either side of a row. Beyond, the processor sees the pattern by itself.
_LINES_IN_FLIGHT = 128  # Per chunk. Of many more prefetches at once, the processor drops some.
_SCALARS = {
    "index": gather.INDEX,
    "reward": gather.REWARD,
    "discount": gather.DISCOUNT,
    "terminated": gather.TERMINATED,
    "truncated": gather.TRUNCATED,
    "alive": gather.ALIVE,
    "next_alive": gather.NEXT_ALIVE,
    "team_discount": gather.TEAM_DISCOUNT,
    "valid": gather.VALID,
    "_age": gather.AGE,
    "_next_age": gather.NEXT_AGE,
    "_window": gather.WINDOW,
}


@dataclass(frozen=True, eq=False)
class Request:
    """What a sampling method asks for."""

    now: bool = False
    timed: bool = False
    drawn: bool = True
    """Whether hindsight applies."""
    weighted: bool = True


STEPS, SEQUENCES = Request(), Request(timed=True)
EPISODES, ALL = Request(timed=True, weighted=False), Request(drawn=False, weighted=False)
LATEST = Request(now=True, drawn=False, weighted=False)


def flat_signature(space: Any) -> Hashable:
    """Equal for spaces that Gymnasium flattens alike."""
    if isinstance(space, spaces.Dict):
        return tuple((key, flat_signature(part)) for key, part in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return tuple(map(flat_signature, space.spaces))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return space.shape, str(space.dtype), np.ravel(sizes).tobytes(), np.ravel(space.start).tobytes()
    return space.shape, str(space.dtype)


def _is_large(column: Column, mode: int) -> bool:
    return column.leaf.nbytes > LARGE and mode != gather.MASK


class Plan:
    """How to gather one kind of batch from one layout."""

    def __init__(
        self, core: Core, agents: list[int], joint: bool, agent_axis: bool, options: Options, request: Request
    ):
        self.core, self.columns, self.agents = core, core.columns, agents
        self.options, self.request = options, request
        layout, schema = core.layout, core.layout.schema
        names = [layout.agents[agent] for agent in agents]
        observation_spaces = [schema.observation_spaces[name] for name in names]
        action_spaces = [schema.action_spaces[name] for name in names]
        self.delays = [options.delay_of(name) for name in names]
        flat = zip(
            map(flat_signature, observation_spaces), map(flat_signature, action_spaces), self.delays, strict=True
        )
        self.form = form = Form(
            agents=names,
            agent_axis=agent_axis,
            joint=joint,
            pooled=not agent_axis and len(agents) > 1,
            timed=request.timed,
            history=options.history,
            repeat=options.padding == "repeat",
            n_step=options.n_step,
            observation_spaces=observation_spaces,
            action_spaces=action_spaces,
            state_space=schema.state_space,
            extras_space=layout.specs["extras"][0] and layout.specs["extras"][0].space,
            delays=self.delays,
            alike=partition(flat),
        )
        if form.pooled and len(form.alike) > 1 and (options.delay is not None or options.prev_action):
            raise ValueError(
                f"Pooling {names_in_words(names)} with delay or prev_action needs equal spaces and delays."
            )
        self._copies: dict[int, list[list[int]]] = {agent: [] for agent in agents}
        self.compressed: list[tuple[Any, int, int, Any]] = []
        """For each compressed leaf: its frames, the output with their handles, the output to fill, and for whom."""
        self._large: dict[Any, list[tuple[int, int]]] = {}
        """For each other large leaf, and for its `next_` twin: the output with the addresses, and the one to fill."""
        self._add_scalars()
        self._add_copies()
        table = np.zeros((len(layout.agents), max(map(len, self._copies.values())), gather.COPY_SIZE + 2), np.int64)
        for agent, copies in self._copies.items():
            table[agent, : len(copies)] = np.reshape(copies, (-1, table.shape[2]))
        self._table = table
        columns = (column for agent in agents for column in layout.columns[agent])
        self._blank = np.zeros(max(column.leaf.nbytes for column in columns) + rows.HEADER.itemsize, np.uint8)

    def _add_scalars(self) -> None:
        form, options, request = self.form, self.options, self.request
        step = not request.now
        relabels = bool(options.hindsight and request.drawn)
        derived = request.timed or options.delay is not None or options.prev_action
        detailed = derived or form.joint or relabels or options.n_step > 1
        draw = Per.TEAM_DRAW if form.joint else Per.DRAW
        scalars = {
            "index": (step, draw, np.int64),
            "reward": (step, Per.CELL, np.float32),
            "discount": (step, Per.CELL, np.float32),
            "terminated": (step, Per.CELL, bool),
            "truncated": (step, Per.CELL, bool),
            "alive": (form.joint or request.now, Per.CELL, bool),
            "next_alive": (form.joint and step, Per.CELL, bool),
            "team_discount": (form.joint and step, Per.TEAM_CELL, np.float32),
            "valid": (request.timed, Per.TEAM_CELL if form.joint else Per.CELL, bool),
            "weight": (options.priority and request.weighted, draw, np.float32),
            "relabeled": (relabels, draw, bool),
            **dict.fromkeys(("_age", "_next_age", "_window"), (detailed, Per.CELL, np.int32)),
        }
        for name, (wanted, per, dtype) in scalars.items():
            if wanted:
                form.add(name, per, form.members, [(dtype, ())])

    def add_agent_index(self) -> None:
        self.form.add("agent_index", Per.DRAW, self.form.members, [(np.int64, ())])

    def _add_copies(self) -> None:
        options = self.options
        history = [options.history] * len(self.agents)
        none = [None] * len(self.agents)
        for prefix in ("",) if self.request.now else ("", "next_"):
            self._add_field(f"{prefix}obs", "obs", gather.OBSERVATIONS, history)
            self._add_field(f"{prefix}action_mask", "mask", gather.MASK, none)
            self._add_field(f"{prefix}state", "state", gather.TEAM if self.form.joint else gather.ONE, none)
            if options.prev_action:
                self._add_field(f"_{prefix}prev_action", "action", gather.ACTIONS, none, [1] * len(none))
            if options.delay is not None:
                self._add_field(f"{prefix}delayed_obs", "obs", gather.OBSERVATIONS, history, self.delays)
                self._add_field(f"{prefix}recent_actions", "action", gather.ACTIONS, self.delays, [1] * len(none))
        if not self.request.now:
            self._add_field("action", "action", gather.ONE, none)
            self._add_field("extras", "extras", gather.ONE, none)

    def _source(self, agent: int, kind: str) -> tuple[Spec | None, list[Any]]:
        """A field's spec and columns. A mask inside the observation is read from there."""
        layout = self.core.layout
        if kind == "mask" and (space := layout.mask_in_obs(agent)) is not None:
            columns = layout.find(agent, "obs")
            return Spec(space), [columns[leaf] for leaf in layout.specs["obs"][agent].under(MASK)]
        return layout.specs[kind][agent], layout.find(agent, kind)

    def _add_field(self, name: str, kind: str, mode: int, frames: list[Any], lags: list[int] | None = None) -> None:
        form = self.form
        sources = [self._source(agent, kind) for agent in self.agents[: 1 if mode == gather.TEAM else None]]
        if not any(spec for spec, _ in sources):
            return
        # Masks of any dtype come out as bool, and agents of different groups may agree in this one field.
        keys = [
            spec and (spec.signature[0], [leaf.shape for leaf in spec.leaves] if kind == "mask" else spec.signature)
            for spec, _ in sources
        ]
        classes = partition((repr(key), count) for key, count in zip(keys, frames, strict=False))
        if form.pooled and len(classes) > 1:
            raise ValueError(f"{names_in_words(form.agents)} cannot be pooled: their {name} differs in shape.")
        for positions in classes:
            spec, count = sources[positions[0]][0], frames[positions[0]]
            members = positions if form.agent_axis else (0,)
            if spec is None:
                form.add(name, Per.CELL, members, [])
                continue
            time = () if count is None else (count,)
            per = Per.TEAM_CELL if mode == gather.TEAM else Per.CELL
            leaves = [(bool if kind == "mask" else leaf.dtype, time + leaf.shape) for leaf in spec.leaves]
            outputs = form.add(name, per, members, leaves, spec).outputs
            for leaf, output in enumerate(outputs):
                columns = [sources[position][1][leaf] for position in positions]
                if _is_large(columns[0][1], mode):
                    output = self._add_handles(name, leaf, output, time, [column.table for _, column in columns])
                for place, (position, (number, column)) in enumerate(zip(positions, columns, strict=True)):
                    lag, place = lags[position] if lags else 0, place if form.agent_axis else 0
                    self._add_copy(self.agents[position], number, column, mode, name, count, lag, output, place)

    def _add_handles(self, name: str, leaf: int, output: int, time: tuple[int, ...], tables: list[Table]) -> int:
        """A large leaf is gathered as addresses, or if compressed as handles. Returns the output for those."""
        values = self.form.outputs[output]
        handles = self.form.add(f"_{name}_{leaf}", values.per, values.members, [(np.int64, time)]).outputs[0]
        if not tables[0].compressed:
            self._large.setdefault((name.replace("next_", ""), values.members, leaf), []).append((handles, output))
        elif len({table.name for table in tables}) == 1:
            self.compressed.append((self.core.frames[tables[0].name], handles, output, ...))
        else:  # Members of different groups have different tables.
            for place, table in enumerate(tables):
                self.compressed.append((self.core.frames[table.name], handles, output, slice(place, place + 1)))
        return handles

    def _add_copy(
        self, agent: int, number: int, column: Any, mode: int, name: str, frames: Any, lag: int, output: int, place: int
    ) -> None:
        entry = [0] * gather.COPY_SIZE
        entry[gather.SOURCE : gather.TARGET] = self.columns[agent, number, [rows.ADDRESS, rows.STRIDE, rows.SIZE]]
        entry[gather.NEXT] = "next_" in name
        entry[gather.FRAMES], entry[gather.LAG] = 1 if frames is None else frames, lag
        relabels = self.options.hindsight and self.request.drawn and mode == gather.OBSERVATIONS
        if relabels and column.leaf.path[:1] == ("desired_goal",):
            wanted = ("achieved_goal", *column.leaf.path[1:])
            twin = next(n for n, other in self.core.layout.find(agent, "obs") if other.leaf.path == wanted)
            entry[gather.GOAL_SOURCE :] = self.columns[agent, twin, [rows.ADDRESS, rows.STRIDE]]
        elif mode == gather.OBSERVATIONS and entry[gather.FRAMES] == 1 and not lag:
            mode = gather.ONE
        elif mode == gather.MASK:
            entry[gather.SIZE], entry[gather.CODE] = math.prod(column.leaf.shape), number_code(column.leaf.dtype)
        if _is_large(column, mode) and not column.table.compressed:
            entry[gather.DEFERRED], entry[gather.SIZE] = True, 8
        entry[gather.MODE] = mode
        self._copies[agent].append([*entry, output, place])

    def at(self, cells: tuple[int, ...]) -> "Sized":
        form, options, layout = self.form, self.options, self.core.layout
        sheet = Sheet(form, cells)
        copies = self._table[..., : gather.COPY_SIZE].copy()
        output, place = self._table[..., -2], self._table[..., -1]
        one_member = math.prod(cells) * copies[..., gather.SIZE] * copies[..., gather.FRAMES]
        copies[..., gather.TARGET] = np.array(sheet.offsets)[output] + place * one_member

        constants = np.full(gather.SLOTS + len(form.members), -1, np.int64)
        record = layout.records[self.agents[0]]
        stride, header = record.dtype.itemsize, record.offset("header")
        lookback = max(map(options.lookback, form.agents))
        back, on = min(header + lookback * stride, _MOST_PREFETCHED), min(options.n_step * stride, _MOST_PREFETCHED)
        constants[: gather.INDEX] = (
            self.core.block,
            form.joint,
            self.request.now,
            form.repeat,
            "_age" in form.fields,
            back,
            on,
            min(_LINES_IN_FLIGHT // ((back + on + 126) // 64), gather.MOST_CELLS),
            self._blank.ctypes.data,
        )
        for name, position in _SCALARS.items():
            if name in form.fields:
                constants[position] = sheet.offsets[sheet.numbers[name]]
        constants[gather.SLOTS :] = self.agents[: len(form.members)]
        complete = not (self.compressed or {"weight", "relabeled", "agent_index"} & form.fields.keys())
        jobs = np.array([large.job(sheet, *outputs) for outputs in self._large.values()]) if self._large else None
        return Sized(self, sheet, constants, copies, jobs, complete)


@dataclass(frozen=True, slots=True)
class Sized:
    """A plan at one batch size."""

    plan: Plan
    sheet: Sheet
    constants: np.ndarray
    copies: np.ndarray
    jobs: np.ndarray | None
    complete: bool
    """Whether `gather` and `copy_large` leave nothing to do."""
