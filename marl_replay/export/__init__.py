"""Bridges to torch's data loading, TorchRL, Minari, vaults and D4RL. Each imports its library only when called."""

from collections.abc import Mapping, Sequence
from typing import Any

from marl_replay.batch import Batch
from marl_replay.export.d4rl import from_d4rl
from marl_replay.export.minari import from_minari, is_exported, to_minari  # noqa: F401  For the command line.
from marl_replay.export.vault import from_vault, is_vault  # noqa: F401  Likewise.
from marl_replay.schema import Agent

__all__ = ["as_dataset", "from_d4rl", "from_minari", "from_vault", "to_minari", "to_tensordict"]


def as_dataset(sampler: Any, batch_size: int, *, batches: int | None = None) -> Any:
    """A `torch.utils.data.IterableDataset` of `sampler.sample(batch_size)`, for `DataLoader(batch_size=None)`.

    It is endless unless `batches` gives the length of one pass. Each worker process draws its own batches,
    from the store as it was when the worker started.

    Examples:
        >>> from marl_replay.export import as_dataset
        >>> dataset = as_dataset(mr.AgentSampler(store, "a"), batch_size=32, batches=2)
        >>> [batch.size for batch in dataset]
        [32, 32]
    """
    from marl_replay.export.dataset import SamplerDataset

    return SamplerDataset(sampler, batch_size, batches)


def to_tensordict(batch: Batch, groups: Mapping[str, Sequence[Agent]] | None = None) -> Any:
    """The same as `batch.to_tensordict(groups)`: a `TensorDict` in TorchRL's layout.

    Examples:
        >>> from marl_replay.export import to_tensordict
        >>> to_tensordict(mr.AgentSampler(store, "a").all())["next", "reward"].tolist()
        [[1.0], [2.0], [3.0]]
    """
    return batch.to_tensordict(groups)
