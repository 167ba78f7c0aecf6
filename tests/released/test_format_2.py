"""A store on disk and a checkpoint of format 2 open whole. The files in format_2 must never be renewed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import marl_replay as mr
from tests.compare import compare_samplers
from tests.concurrency.workers import check_counting
from tests.released.test_format_1 import played

FORMAT_2 = Path(__file__).parent / "format_2"


@pytest.mark.parametrize("how", [{}, {"mmap": True}, {"shared": True}], ids=str)
def test_a_compressed_checkpoint(how):
    play = played(compress=True)

    play.store = mr.Store.load(FORMAT_2 / "compress", **how)

    compare_samplers(play.store, play.log, history=2)
    if "mmap" not in how:
        compare_samplers(play.run(9).store, play.log, history=2)


def test_a_compressed_checkpoint_is_still_written_as_it_was(tmp_path):
    """From its own blocks, since another version of LZ4 may compress differently."""
    mr.Store.load(FORMAT_2 / "compress").save(tmp_path)

    wanted = {file.name: file.read_bytes() for file in (FORMAT_2 / "compress").iterdir()}
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == wanted


def test_a_store_on_disk_whose_writer_was_killed_between_two_lanes_of_one_write(tmp_path):
    """Step `n` of each lane goes from the observation `n` to `n + 1`, with the reward `n`."""
    folder = shutil.copytree(FORMAT_2 / "unfinished_write", tmp_path / "live")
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
