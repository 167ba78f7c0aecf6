"""A sampler as a torch dataset."""

import itertools
from collections.abc import Iterator

from torch.utils.data import IterableDataset, get_worker_info

from marl_replay.common import whole_number
from marl_replay.sampling import Batch, Mix, Sampler, parts_of


class SamplerDataset(IterableDataset[Batch]):
    def __init__(self, sampler: Sampler | Mix, batch_size: int, batches: int | None) -> None:
        self.sampler = sampler
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.batches = None if batches is None else whole_number("batches", batches, 0)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        first, stride = (0, 1) if worker is None else (worker.id, worker.num_workers)
        if worker is not None:  # Torch gives each worker of each pass another seed.
            for sampler in self.sampler.samplers if isinstance(self.sampler, Mix) else [self.sampler]:
                parts_of(sampler).random.branch(worker.seed)
        for _ in itertools.islice(itertools.count(), first, self.batches, stride):
            yield self.sampler.sample(self.batch_size)
