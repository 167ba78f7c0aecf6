"""A replay buffer for TorchRL's collectors, losses and trainers."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from marl_replay.batch import Batch, Device
from marl_replay.common import whole_number
from marl_replay.errors import CheckpointError
from marl_replay.files import as_path, atomic_write
from marl_replay.integrations.building import end_episodes, open_store, split_options, warn_of_default_gamma
from marl_replay.integrations.tensordicts import Key, as_key
from marl_replay.integrations.torchrl.keys import COLLECTOR_KEYS, Form, KeyPlan
from marl_replay.integrations.torchrl.priorities import errors_of
from marl_replay.integrations.torchrl.reading import tensordict_of
from marl_replay.integrations.torchrl.teams import teams_of
from marl_replay.integrations.torchrl.writing import arrays_of, forms_of, inputs_of, values_of_inputs
from marl_replay.sampling import JointSampler, Options
from marl_replay.schema import refusal, to_numpy
from marl_replay.store import PathLike, Store, TransitionWriter

_VERSION = 1
_STORE = "store"
_REST = "buffer.pt"


class _Parts(NamedTuple):
    """All that depends on the batches' keys. It is replaced as one, since a collector may write from a thread."""

    plan: KeyPlan
    sampler: JointSampler
    writer: TransitionWriter


class ReplayBuffer:
    """Takes the place of a `TensorDictReplayBuffer`. A draw has the keys that the collector gave, `[B]` of each.

    Args:
        env: the environment that fills it. It gives the groups of agents, and a lane for each of its copies.
        capacity: as for `Store`. A step of all agents takes one row, and an episode's final observation one more.
        batch_size: of `sample()`.
        lanes: the copies of the environment that a batch comes from, if these are more than those of `env`.
        priority_key: where `update_tensordict_priority` finds the errors.
        device: of the draws.
        **options: those of a `JointSampler`; and `path`, `compress` or `storage` for the store.

    Attributes:
        storage (Store): `store`, under the name that TorchRL's trainers ask for.
        add (Callable): another name for `extend`.

    Examples:
        >>> from torchrl.envs import PendulumEnv
        >>> from marl_replay.integrations.torchrl import ReplayBuffer
        >>> env = PendulumEnv()
        >>> buffer = ReplayBuffer(env, capacity=100, batch_size=32)
        >>> buffer.extend(env.rollout(3))
        >>> len(buffer), buffer.sample()["next", "reward"].shape
        (3, torch.Size([32, 1]))
    """

    def __init__(
        self,
        env: EnvBase,
        capacity: float,
        *,
        batch_size: int | None = None,
        lanes: int | None = None,
        priority_key: str | Key = "td_error",
        device: Any = None,
        **options: Any,
    ) -> None:
        self._teams = teams_of(env)
        self._lanes = self._teams.lanes if lanes is None else lanes
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.priority_key = priority_key
        self.device = Device("cpu" if device is None else device).device
        self._capacity = whole_number("capacity", capacity, 1)
        usable = [name for name in Options.__annotations__ if name != "device"]
        self._store_options, self._options = split_options(options, usable, torch.get_rng_state().numpy())
        warn_of_default_gamma(options.get("n_step", 1), options.get("gamma"))
        hindsight = options.get("hindsight")
        if hindsight and hindsight.terminated_fn and self._teams.groups[0].key:
            raise ValueError("The team's flags come back as they were given, so hindsight cannot take a terminated_fn.")
        self._has_seen_keys = False
        self._parts = self._new_parts(forms_of(arrays_of(env.fake_tensordict())), path=None)

    def _new_parts(self, forms: dict[Key, Form], **changes: Any) -> _Parts:
        plan = KeyPlan(self._teams, forms)
        self._refuse_stale_rewards(plan)
        store = open_store(
            plan.observation_spaces,
            plan.action_spaces,
            self._capacity,
            lanes=self._lanes,
            state_space=plan.state_space,
            extras=plan.extra_spaces,
            **self._store_options | changes,
        )
        return self._parts_around(store, plan)

    def _parts_around(self, store: Store, plan: KeyPlan) -> _Parts:
        return _Parts(plan, JointSampler(store, **self._options), TransitionWriter(store, inputs_of(plan)))

    def _refuse_stale_rewards(self, plan: KeyPlan) -> None:
        if self._options.get("n_step", 1) == 1 and self._options.get("hindsight") is None:
            return
        for key, field, *_ in plan.entries:
            if field == "extras" and key[0] == "next" and (key[-1] == "reward" or key[1:] in self._teams.reward_keys):
                raise refusal(
                    f"n_step and hindsight change one reward for each agent, so {key} would not fit it. Leave it out: "
                    'a draw has the mean over the agents as ("next", "reward")'
                )

    @property
    def sampler(self) -> JointSampler:
        """The sampler behind `sample`. It gives NumPy arrays, and is replaced whenever `store` is."""
        return self._parts.sampler

    @property
    def store(self) -> Store:
        """What holds the steps.

        It is replaced when a batch first shows the policy's own keys, with a `path` at the first batch, and by `loads`.
        """
        return self.sampler.store

    storage = store  # TorchRL's trainers ask this for a `device`, and take none for the CPU.

    @property
    def write_count(self) -> int:
        """All steps ever added."""
        return self.store.total_steps

    def __len__(self) -> int:
        """The steps held, over all copies of the environment."""
        return len(self.store)

    # Writing

    def extend(self, data: TensorDictBase) -> None:
        """Store a batch `[T]` or `[copies, T]`, also if it was flattened. Tensors are kept, other objects are not.

        Steps that follow each other share their observation. Others are stored too, each as an episode's first.

        Raises:
            ValueError: a key of the first batch is missing, or a value does not fit. Nothing was stored.
        """
        arrays = arrays_of(data)
        count = data.batch_size.numel()
        if not count:
            return
        if not self._has_seen_keys:
            forms = forms_of(arrays)
            if forms != self._parts.plan.forms or self._store_options.get("path") is not None:
                self._parts = self._new_parts(forms)
            self._has_seen_keys = True
        if new_keys := arrays.keys() - self._parts.plan.forms.keys() - COLLECTOR_KEYS:
            self._take_in({key: arrays[key] for key in sorted(new_keys)})
        plan, _, writer = self._parts
        writer.write(values_of_inputs(plan, arrays, count), count)

    def _take_in(self, new: dict[Key, np.ndarray]) -> None:
        """After random play, the policy's keys appear. The steps so far move to a store that has them, as zeros."""
        old = self._parts
        if self._store_options.get("path") is not None or any(key[0] == "next" for key in new):
            warnings.warn(f"The first batch did not have the keys {list(new)}, so they are left out.", stacklevel=3)
            return
        plan, _, writer = parts = self._new_parts(old.plan.forms | forms_of(new))
        if len(self):
            steps = tensordict_of(JointSampler(self.store).all(), old.plan, {}, torch.device("cpu"))
            writer.write(values_of_inputs(plan, arrays_of(steps), len(steps)), len(steps))
        self._parts = parts

    add = extend

    def empty(self) -> None:
        """Truncate the open episodes, and drop all steps."""
        end_episodes(self.store)
        self.store.clear()

    # Reading

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A `TensorDict` with `index`, and with priorities `priority_weight`. `return_info` adds a dict of these two.

        Raises:
            NotEnoughData: the buffer is empty.
        """
        size = self.batch_size if batch_size is None else batch_size
        if size is None:
            raise ValueError("Give a batch_size, to sample or when you build the buffer.")
        parts = self._parts
        data = self._as_tensordict(parts.sampler.sample(size), parts)
        return (data, data.select("index", "priority_weight", strict=False).to_dict()) if return_info else data

    def __iter__(self) -> Iterator[TensorDict]:
        while True:
            yield self.sample()

    def __getitem__(self, positions: Any) -> TensorDict:
        """Steps by their position in `sampler.all()`, so `buffer[:]` has all: by copy, oldest first."""
        parts = self._parts
        index = parts.sampler.indices()[positions if isinstance(positions, slice) else to_numpy(positions)]
        data = self._as_tensordict(parts.sampler.get(np.ravel(index)), parts)
        return data if np.ndim(index) else data[0]

    def _as_tensordict(self, batch: Batch, parts: _Parts) -> TensorDict:
        return tensordict_of(batch, parts.plan, self._options, self.device)

    # Priorities

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of a draw's `index` from the errors in `priority`.

        A step's error is the largest along any further axes. Without priorities or a selector, nothing happens.

        Examples:
            >>> from torchrl.envs import PendulumEnv
            >>> from marl_replay.integrations.torchrl import ReplayBuffer
            >>> env = PendulumEnv()
            >>> buffer = ReplayBuffer(env, capacity=100, priority=mr.Priority(alpha=1, epsilon=0))
            >>> buffer.extend(env.rollout(2))
            >>> index = buffer[:]["index"]
            >>> buffer.update_priority(index, np.array([[1.0, -3.0], [2.0, 0.0]]))
            >>> buffer.sampler.priorities(index).tolist()
            [3.0, 2.0]
        """
        learners = [selector for selector in self.sampler.selectors if hasattr(selector, "update")]
        if self._options.get("priority") is not None or learners:
            index = to_numpy(index).ravel()
            self.sampler.update_priorities(index, np.abs(to_numpy(priority)).reshape(len(index), -1).max(1))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set priorities from the errors that losses have put into a draw or its groups. Absent agents do not count."""
        errors = errors_of(data, as_key(self.priority_key), self._parts.plan)
        if errors is not None:
            self.update_priority(data.get("index"), errors)

    # Keeping it

    def dumps(self, path: PathLike) -> None:
        """Write a directory with a checkpoint of the store, the keys and the sampler's state.

        Examples:
            >>> from torchrl.envs import PendulumEnv
            >>> from marl_replay.integrations.torchrl import ReplayBuffer
            >>> env = PendulumEnv()
            >>> buffer = ReplayBuffer(env, capacity=100)
            >>> buffer.extend(env.rollout(3))
            >>> buffer.dumps("buffer")
            >>> again = ReplayBuffer(env, capacity=100)
            >>> again.loads("buffer")
            >>> len(again)
            3
        """
        directory = as_path(path)
        directory.mkdir(parents=True, exist_ok=True)
        plan, sampler, _ = self._parts
        forms = {key: tuple(form) for key, form in plan.forms.items()}
        rest = {"version": _VERSION, "forms": forms, "sampler": sampler.state_dict()}
        sampler.store.save(directory / _STORE)
        with atomic_write(directory / _REST, durable=True) as draft:
            torch.save(rest, draft)

    def loads(self, path: PathLike) -> None:
        """Go on from `dumps`, with this buffer's options and the saved capacity. The store is then in memory."""
        directory = as_path(path)
        rest = torch.load(directory / _REST, weights_only=True)
        if rest["version"] > _VERSION:
            raise CheckpointError(f"{path} is from a newer release.")
        store = Store.load(directory / _STORE, storage=self._store_options.get("storage"))
        plan = KeyPlan(self._teams, {key: Form(*form) for key, form in rest["forms"].items()})
        saved = (store.observation_spaces, store.action_spaces, store.extra_spaces, store.state_space)
        if saved != (plan.observation_spaces, plan.action_spaces, plan.extra_spaces, plan.state_space):
            raise CheckpointError(f"{path} is of an environment with other agents or spaces. The buffer is unchanged.")
        self._refuse_stale_rewards(plan)
        parts = self._parts_around(store, plan)
        parts.sampler.load_state_dict(rest["sampler"])
        self._parts = parts
        self._has_seen_keys = store.total_steps > 0

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The bytes of each file of `dumps`."""
        with tempfile.TemporaryDirectory() as directory:
            self.dumps(directory)
            files = [file for file in Path(directory).rglob("*") if file.is_file()]
            return {
                file.relative_to(directory).as_posix(): torch.from_numpy(np.fromfile(file, np.uint8)) for file in files
            }

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        """As `loads`, from what `state_dict()` gave."""
        with tempfile.TemporaryDirectory() as directory:
            for name, content in state.items():
                file = Path(directory, name).resolve()
                if not file.is_relative_to(Path(directory).resolve()):
                    raise CheckpointError(f"{name!r} is no part of a buffer's state.")
                file.parent.mkdir(parents=True, exist_ok=True)
                to_numpy(content).tofile(file)
            self.loads(directory)
