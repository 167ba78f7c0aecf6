"""The part of a gather that runs on a store's device: taking the rows whose numbers the kernels have listed."""

from typing import Any

from marl_replay.batch import concatenate
from marl_replay.rings import BLANK_ROW
from marl_replay.sampling.gather.outputs import BatchOutputs
from marl_replay.sampling.gather.records import DeviceLeaf
from marl_replay.schema import FREE, torch_dtype


def take_on_device(outputs: BatchOutputs, arrays: list[Any]) -> None:
    """Fill in the outputs that are not in the block. The others have been sent."""
    columns = outputs.reader.device_columns
    with columns.lock:
        columns.catch_up()
        for leaf in outputs.device_leaves:
            arrays[leaf.values] = columns.take(leaf.column, arrays[leaf.rows])
    for leaf in outputs.device_leaves:
        if leaf.mask_parts:
            arrays[leaf.values] = _as_mask(leaf, arrays[leaf.values], arrays[leaf.rows], outputs)
    for whole, runs in outputs.joined.items():
        arrays[whole] = concatenate([arrays[run] for run in runs], 0)


def _as_mask(leaf: DeviceLeaf, stored: Any, rows: Any, outputs: BatchOutputs) -> Any:
    """What `copy_masks` makes of a mask on the host."""
    dtype = torch_dtype(outputs.outputs[leaf.values].dtype)
    sizes = [part.size for part in leaf.mask_parts]
    masks = []
    for values, part in zip(stored.view(*rows.shape, sum(sizes)).split(sizes, -1), leaf.mask_parts, strict=True):
        mask = values != 0
        if not part.free:
            masks.append((mask | ~mask.any(-1, keepdim=True)).to(dtype))
            continue
        mask = mask.to(dtype)
        if part.free == FREE:
            mask = mask.masked_fill(values == FREE, FREE)
        masks.append(mask.masked_fill(rows[..., None] == BLANK_ROW, part.free))
    return concatenate(masks, -1).view(stored.shape)
