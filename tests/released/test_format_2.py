"""A store on disk of format 2 opens whole. The files in format_2 must never be renewed."""

import shutil
from pathlib import Path

import numpy as np

import marl_replay as mr
from tests.concurrency.workers import check_counting


def test_a_store_on_disk_whose_writer_was_killed_between_two_lanes_of_one_write(tmp_path):
    """Step `n` of each lane goes from the observation `n` to `n + 1`, with the reward `n`."""
    folder = shutil.copytree(Path(__file__).parent / "format_2/unfinished_write", tmp_path / "live")
    heads, heads_before = np.load(folder / "cursors.npy")[..., 0]
    assert heads[0, 0] != heads[1, -1]
    steps = heads_before[0, 0]

    for readonly, newest in ((True, steps - 2), (False, steps - 1)):
        with mr.Store.open(folder, readonly=readonly) as store:
            batch = mr.JointSampler(store).all()

            check_counting(batch)
            assert batch.reward[0, batch.lane == 0].tolist() == list(range(steps - 3, newest + 1))
            assert batch.reward[0, -1] == newest
    assert (store.total_steps, len(store)) == (2 * steps, 6)
