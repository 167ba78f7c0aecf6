"""Checkpoints that keep observations compressed."""

import errno
import json
import os
import tempfile
import tracemalloc

import lz4.block
import numpy as np
import pytest
from gymnasium import spaces

import marl_replay as mr
from marl_replay import cli
from marl_replay.files import manifest, npy, scratch
from marl_replay.rings import block_size_limits
from tests.compare import compare_samplers
from tests.play import RandomPlay, live, numbers_store, one_life
from tests.store.test_damage import correct_checksums, read_body
from tests.store.test_storage import Inverted

KINDS = [("image", "discrete"), ("vector", "box"), ("image", "box"), ("image", "discrete")]
FRAME = spaces.Box(0, 1000, (64, 64), np.int16)
FRAME_NBYTES = 64 * 64 * 2
BLOCKS = "1-group0.obs0.lz4.npy"
SIZES = "1-group0.obs0.sizes.npy"
LOADS = [{}, {"mmap": True}, {"shared": True}, {"storage": Inverted}, {"capacity": 2}]


def frames(count, **options):
    """Frame `n` is all `n`."""
    values = [np.full(FRAME.shape, n, FRAME.dtype) for n in range(count)]
    return one_life(values, capacity=count, seen=FRAME, **(options or {"compress": True}))


def version_of(folder):
    return json.loads((folder / "manifest.json").read_text())["version"]


def rewrite(file, array):
    file.write_bytes(npy.header(array.shape, array.dtype) + array.tobytes())


def replace_blocks(folder, blocks, size_dtype="<u4"):
    rewrite(folder / BLOCKS, np.frombuffer(b"".join(blocks), np.uint8))
    rewrite(folder / SIZES, np.array([len(block) for block in blocks], size_dtype))
    correct_checksums(folder)


@pytest.mark.parametrize("keeping", [{"compress": True}, {"storage": Inverted}], ids=["lz4", "own"])
def test_the_files_are_small_and_a_later_save_deletes_them(tmp_path, keeping):
    store = frames(200, **keeping)

    store.save(tmp_path)
    store.save(tmp_path)

    names = ["cursors", "group0", "group0.obs0.lz4", "group0.obs0.sizes"]
    assert sorted(os.listdir(tmp_path)) == sorted([f"2-{name}.npy" for name in names] + ["manifest.json"])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 200 * FRAME_NBYTES / 50
    assert version_of(tmp_path) == 2


@pytest.mark.parametrize("store", [frames(3, compress=False), one_life([1, 2], compress=True)], ids=["plain", "small"])
def test_without_a_compressed_table_the_version_is_1(tmp_path, store):
    store.save(tmp_path)

    assert version_of(tmp_path) == 1


def test_spaces_that_only_plain_files_can_vouch_for_still_load(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_ELEMENTS_WITHOUT_ROWS", 100)

    frames(3).save(tmp_path)

    assert mr.AgentSampler(mr.Store.load(tmp_path)).all().next_obs[:, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize("calls", [12, 90])
@pytest.mark.parametrize("turn_based", [False, True])
@pytest.mark.parametrize("keeping", [{"compress": True}, {"storage": Inverted}], ids=["lz4", "own"])
@pytest.mark.parametrize("how", [*LOADS[:-1], {"capacity": 8}, {"capacity": 70, "shared": True}], ids=str)
def test_every_way_to_load_gives_the_steps_that_were_added(tmp_path, how, keeping, turn_based, calls):
    play = RandomPlay(calls, KINDS, capacity=30, lanes=2, turn_based=turn_based, **keeping).run(calls)
    play.store.save(tmp_path)

    play.store = mr.Store.load(tmp_path, **how)

    if "capacity" in how:
        play.log.resize(how["capacity"])
    compare_samplers(play.store, play.log, history=2)
    if "mmap" not in how:
        compare_samplers(play.run(9).store, play.log, history=2)


@pytest.mark.parametrize("how", LOADS, ids=str)
def test_an_empty_store(tmp_path, how):
    numbers_store(seen=FRAME, compress=True).save(tmp_path)

    assert len(mr.Store.load(tmp_path, **how)) == 0


@pytest.mark.parametrize("calls", [7, 90])
@pytest.mark.parametrize("how", ["mmap", "shared"])
def test_views_are_those_of_a_store_that_was_never_compressed(tmp_path, how, calls):
    plain, packed = (RandomPlay(1, KINDS, capacity=30, lanes=2, compress=c).run(calls).store for c in (False, True))
    packed.save(tmp_path)

    loaded = mr.Store.load(tmp_path, **{how: True})

    for agent in plain.agents:
        assert np.array_equal(loaded.group(agent).obs, plain.group(agent).obs)


def test_neither_a_save_nor_a_load_compresses_again(tmp_path, monkeypatch):
    store = frames(600)  # More than one piece.
    compress = lz4.block.compress
    calls = []
    monkeypatch.setattr(lz4.block, "compress", lambda *value, **options: calls.append(1) or compress(*value, **options))

    store.save(tmp_path)
    loaded = mr.Store.load(tmp_path)

    assert len(calls) == 1  # The zeros that every new store has.
    assert loaded.nbytes == store.nbytes
    assert (mr.AgentSampler(loaded).all().obs == np.arange(599)[:, None, None]).all()


def test_values_that_do_not_compress_are_within_the_limits(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(2, 1_000_000), dtype=np.uint8)
    values = [noise[0], 0 * noise[0], noise[1]]
    live(numbers_store(seen=spaces.Box(0, 255, noise.shape[1:], np.uint8), compress=True), values).save(tmp_path)

    assert np.array_equal(mr.AgentSampler(mr.Store.load(tmp_path)).all().next_obs, values[1:])


def refuse_files_in(monkeypatch, folders):
    make = tempfile.TemporaryFile

    def make_or_refuse(dir, **options):
        if dir in folders:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return make(dir=dir, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", make_or_refuse)


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_mapped_checkpoint_need_not_fit_in_memory_and_leaves_no_file(tmp_path, monkeypatch, is_read_only):
    frames(1000).save(tmp_path)
    files = sorted(os.listdir(tmp_path))
    mr.Store.load(tmp_path, mmap=True)  # Compiling takes memory too.
    monkeypatch.setattr(scratch, "_MOST_IN_MEMORY_NBYTES", 0)
    refuse_files_in(monkeypatch, [tmp_path] if is_read_only else [])

    tracemalloc.start()
    obs = mr.Store.load(tmp_path, mmap=True).obs
    _, most_nbytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert most_nbytes < 0.6 * obs.nbytes and sorted(os.listdir(tmp_path)) == files
    assert (obs[0] == np.arange(1000)[:, None, None]).all() and not obs.flags.writeable


def test_a_mapped_checkpoint_says_so_if_it_finds_no_room(tmp_path, monkeypatch):
    frames(3).save(tmp_path)
    monkeypatch.setattr(scratch, "_MOST_IN_MEMORY_NBYTES", 0)
    refuse_files_in(monkeypatch, [tmp_path, None])

    with pytest.raises(OSError, match="set TMPDIR, or load without mmap"):
        mr.Store.load(tmp_path, mmap=True)


def test_the_command_line_sees_the_same_store(tmp_path, capsys):
    reports = []
    for compress in (False, True):
        frames(5, compress=compress).save(tmp_path)
        assert cli.main(["inspect", str(tmp_path)]) == 0
        reports.append(capsys.readouterr().out)

    assert reports[0] == reports[1] != ""


@pytest.mark.parametrize("how", LOADS[:-1], ids=str)
def test_blocks_from_a_big_endian_machine(tmp_path, how):
    frames(3).save(tmp_path)
    replace_blocks(tmp_path, [lz4.block.compress(np.full(FRAME.shape, n, ">i2").tobytes()) for n in range(3)], ">u4")

    assert mr.AgentSampler(mr.Store.load(tmp_path, **how)).all().next_obs[:, 5, 5].tolist() == [1, 2]


WHOLE = lz4.block.compress(bytes(FRAME_NBYTES))
SIZE = WHOLE[:4]
BAD_BLOCKS = {
    "empty": b"",
    "too short for its values": WHOLE[: block_size_limits(FRAME_NBYTES)[0] - 1],
    "too long for its values": WHOLE + bytes(2 * FRAME_NBYTES),
    "cut": WHOLE[:-1],
    "with more behind it": WHOLE + b"x",
    "asks for 2 GB": b"\xff\xff\xff\x7f" + WHOLE[4:],
    "of a smaller value": lz4.block.compress(bytes(FRAME_NBYTES - 2)),
    "holds less than it says": SIZE + lz4.block.compress(bytes(FRAME_NBYTES - 2))[4:],
    "holds more than it says": SIZE + lz4.block.compress(bytes(FRAME_NBYTES + 2))[4:],
    "noise": SIZE + np.random.default_rng(0).bytes(100),
}


@pytest.mark.parametrize("fault", BAD_BLOCKS)
def test_a_bad_block_under_a_right_checksum_is_refused_by_the_load(tmp_path, fault):
    frames(3).save(tmp_path)
    replace_blocks(tmp_path, [WHOLE, BAD_BLOCKS[fault], WHOLE])

    for how in LOADS:
        with pytest.raises(mr.CheckpointError, match=r"obs0\.(lz4|sizes)\.npy is damaged"):
            mr.Store.load(tmp_path, **how)


@pytest.mark.parametrize("change", [[1, -1, 0], [0, 0, 1], [0, 0, -1], [2**31, 2**31, 0]], ids=str)
def test_wrong_sizes_under_a_right_checksum_are_refused(tmp_path, change):
    frames(3).save(tmp_path)
    rewrite(tmp_path / SIZES, (np.load(tmp_path / SIZES) + np.array(change)).astype(np.uint32))
    correct_checksums(tmp_path)

    for how in LOADS:
        with pytest.raises(mr.CheckpointError, match=r"obs0\.(lz4|sizes)\.npy"):
            mr.Store.load(tmp_path, **how)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda body: body.update(version=1), "does not list"),
        (lambda body: body["schema"].update(compress=False), "does not list"),
        (lambda body: body["schema"]["spaces"][0].update(shape=[64, 63]), "cannot be unpacked"),
        (lambda body: body["schema"]["spaces"][0].update(shape=[640, 640]), "not the sizes of values"),
        (lambda body: body["schema"]["spaces"][0].update(shape=[10**6, 10**6]), "larger than its files"),
    ],
)
def test_a_manifest_cannot_make_blocks_hold_something_else(tmp_path, edit, problem):
    frames(3).save(tmp_path)
    body = read_body(tmp_path)
    edit(body)
    (tmp_path / "manifest.json").write_bytes(manifest.with_checksum(body))

    for how in LOADS:
        with pytest.raises(mr.CheckpointError, match=problem):
            mr.Store.load(tmp_path, **how)


def test_a_write_in_the_middle_of_a_save_gives_no_row_another_rows_frame(tmp_path, monkeypatch):
    store = frames(600)
    storages = store.rings.storages
    blocks_of_keys = storages.blocks_of_keys

    def after_some_writes(table, keys):
        for _ in range(5):
            store.add({"a": 0}, {"a": np.full(FRAME.shape, store.total_steps + 1, FRAME.dtype)}, {"a": 0}, {}, {})
        return blocks_of_keys(table, keys)

    monkeypatch.setattr(storages, "blocks_of_keys", after_some_writes)
    store.save(tmp_path)

    batch = mr.AgentSampler(mr.Store.load(tmp_path)).all()
    assert batch.t.tolist() == list(range(5, 604)) and (batch.obs == batch.t[:, None, None]).all()
