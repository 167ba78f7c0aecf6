"""`pytest --device NAME`: the stores that tests make in memory are on that torch device instead.

Arrays for `add_batch` go in as tensors there. A batch is made there, derived fields and all, and only then turned into
arrays, so that the tests can compare it with the reference as they always do.
"""

import numpy as np

import marl_replay as mr
from marl_replay.batch import FIELDS
from marl_replay.sampling.gather import GatherPlan
from marl_replay.schema import map_tree, to_numpy
from marl_replay.store import store as store_module
from tests.optional import torch


def as_tensors(value, device):
    if type(value) is list:
        return [as_tensors(part, device) for part in value]
    if type(value) in (dict, tuple):
        return map_tree(lambda part: as_tensors(part, device), value)
    is_numbers = type(value) is np.ndarray and value.dtype.isnative and value.dtype.char in "?bBhHiIlLefd"
    return torch.tensor(value.copy(), device=device) if is_numbers else value


def as_arrays(values):
    for name in FIELDS:
        values[name]
    return values.with_leaves(lambda leaf: to_numpy(leaf) if torch.is_tensor(leaf) else leaf, device=None)


def put_stores_on(device, monkeypatch):
    torch.device(device)  # Without torch, this skips the test.
    build = mr.Store.__init__
    load = mr.Store.load.__func__
    write_arrays = store_module.write_arrays
    values_of_block = GatherPlan.values

    def with_device(options):
        if any(options.get(name) for name in ("path", "shared", "storage", "mmap")) or "device" in options:
            return options
        return {name: value for name, value in options.items() if name != "compress"} | {"device": device}

    def values(plan, block):
        is_unasked = plan.outputs.schema.device and plan.outputs.options["device"] is None
        return as_arrays(values_of_block(plan, block)) if is_unasked else values_of_block(plan, block)

    monkeypatch.setattr(
        mr.Store, "__init__", lambda store, *given, **options: build(store, *given, **with_device(options))
    )
    monkeypatch.setattr(
        mr.Store, "load", classmethod(lambda cls, path, **options: load(cls, path, **with_device(options)))
    )
    monkeypatch.setattr(
        store_module,
        "write_arrays",
        lambda rings, operation, arrays: write_arrays(rings, operation, as_tensors(arrays, device)),
    )
    monkeypatch.setattr(GatherPlan, "values", values)
