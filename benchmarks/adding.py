"""Adding what real environments give, beside the peers.

A step is a dict of *leaves* by name, each `[agents, ...]`, or for the state `[...]`. We get it as PettingZoo's dicts. A
peer gets the same dicts through the glue that stacks each leaf, and keeps the last step's for its `obs`.
"""

import functools
import operator

import cpprb
import numpy as np
import stable_baselines3.common.buffers as sb3
import torch
from gymnasium import spaces

import marl_replay as mr
from benchmarks import peers
from benchmarks.environments import ACTIONS, AGENTS, CHOICES, NAMES, SIZE
from benchmarks.timing import OURS, against_peers, race
from marl_replay.schema import array_space

ROWS = 48_000
LANES = 64
_STATE = 96
_OBSERVED = ("obs", "position", "mask", "state")


def leaves_of(traits: set[str], lead: tuple[int, ...] = ()) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    each = (*lead, AGENTS)
    leaves = {
        "obs": random.random((*each, SIZE - 8 * ("Dict observations" in traits)), np.float32),
        "action": random.integers(ACTIONS, size=each),
        "reward": random.random(each, np.float32),
        "terminated": np.zeros(each, bool),
    }
    further = {
        "Dict observations": {"position": random.random((*each, 8), np.float32)},
        "masks": {"mask": (np.arange(ACTIONS) <= leaves["action"][..., None]).astype(np.int8)},
        "state": {"state": random.random((*lead, _STATE), np.float32)},
        "Dict actions": {"aim": random.random((*each, 2), np.float32)},
        "extras": {"log_prob": random.random(each, np.float32)},
        "`present`": {"present": np.ones(each, bool) & (np.arange(AGENTS) > 0)},
    }
    for trait in traits & further.keys():
        leaves |= further[trait]
    return leaves


def _tree(leaves: dict, first: str, second: str, part):
    """An observation or an action: one leaf, or a dict of two."""
    return {name: part(leaves[name]) for name in (first, second)} if second in leaves else part(leaves[first])


def _store_for(leaves: dict, lanes: int | None) -> mr.Store:
    def space(array):
        return CHOICES if array.dtype.kind == "i" else array_space(array.shape[1 + bool(lanes) :], np.float32)

    def of_all(tree):
        return dict.fromkeys(NAMES, spaces.Dict(tree) if isinstance(tree, dict) else tree)

    return mr.Store(
        of_all(_tree(leaves, "obs", "position", space)),
        of_all(_tree(leaves, "action", "aim", space)),
        ROWS,
        lanes=lanes or 1,
        state_space=array_space((_STATE,), np.float32) if "state" in leaves else None,
        extras={"log_prob": array_space((), np.float32)} if "log_prob" in leaves else None,
    )


def _check_store(store: mr.Store, leaves: dict) -> None:
    """`leaves` are one lane's."""
    sampler = mr.JointSampler(store)
    batch = sampler.sample(256)
    batch = batch.take(batch.lane == 0) if (batch.lane == 0).any() else sampler.get(sampler.indices()[:1])
    found = {
        **(batch.next_obs if "position" in leaves else {"obs": batch.next_obs}),
        **(batch.action if "aim" in leaves else {"action": batch.action}),
        **(batch.extras or {}),
        "reward": batch.reward,
        "terminated": batch.terminated,
        "mask": batch.next_action_mask,
        "present": batch.alive,
    }
    alive = leaves.get("present", slice(None))
    for name, leaf in leaves.items():
        right = batch.next_state[0] == leaf if name == "state" else found[name][alive, 0] == leaf[alive]
        assert right.all(), name


def _with_next(leaves: dict) -> dict:
    return {**leaves, **{f"next_{name}": leaves[name] for name in _OBSERVED if name in leaves}}


class StableBaselines:
    """Each of its `n_envs` is an agent, or with a state, which it would repeat for each, a whole lane.

    It keeps every key of a Dict observation twice. So the leaves of the step go into its action, side by side.
    """

    name = "SB3"

    def __init__(self, leaves: dict, lanes: int | None):
        self.observed = [name for name in _OBSERVED if name in leaves]
        self.acted = [name for name in leaves if name not in (*_OBSERVED, "reward", "terminated")]
        self.by_lane = "state" in leaves
        self.acted += ["reward", "terminated"] * self.by_lane
        self.entries = (lanes or 1) * (1 if self.by_lane else AGENTS)
        seen = {name: array_space((leaves[name].size // self.entries,), leaves[name].dtype) for name in self.observed}
        width = sum(leaves[name].size for name in self.acted) // self.entries
        actions = CHOICES if self.acted == ["action"] else array_space((width,), np.float32)
        kind, space = (sb3.DictReplayBuffer, spaces.Dict(seen)) if len(seen) > 1 else (sb3.ReplayBuffer, seen["obs"])
        size = ROWS * self.entries // (lanes or 1)
        self.buffer = kind(size, space, actions, "cpu", self.entries, handle_timeout_termination=False)
        self.zeros = np.zeros(self.entries, np.float32)
        self.last = None

    def add(self, leaves):
        entries = self.entries
        if len(self.observed) > 1:
            seen = {name: leaves[name].reshape(entries, -1) for name in self.observed}
        else:
            seen = leaves["obs"].reshape(entries, -1)
        if len(self.acted) > 1:
            action = np.concatenate([leaves[name].reshape(entries, -1) for name in self.acted], 1, dtype=np.float32)
        else:
            action = leaves["action"]
        if self.by_lane:
            reward = done = self.zeros
        else:
            reward, done = leaves["reward"].ravel(), leaves["terminated"].ravel()
        self.buffer.add(seen if self.last is None else self.last, seen, action, reward, done, ())
        self.last = seen

    def newest(self):
        stored = self.buffer.next_observations
        return (stored["obs"] if isinstance(stored, dict) else stored)[self.buffer.pos - 1]


class Cpprb:
    name = "cpprb"

    def __init__(self, leaves: dict, lanes: int | None):
        lead = int(bool(lanes))
        form = {key: {"shape": leaf.shape[lead:], "dtype": leaf.dtype} for key, leaf in _with_next(leaves).items()}
        self.buffer = cpprb.ReplayBuffer(ROWS, form)
        self.lanes = lanes or 1

    def add(self, leaves):
        self.buffer.add(**_with_next(leaves))

    def newest(self):
        return self.buffer._encode_sample(np.arange(self.lanes))["next_obs"]


class TorchRL:
    name = "TorchRL"

    def __init__(self, leaves: dict, lanes: int | None):
        self.buffer = peers.torchrl.ReplayBuffer(storage=peers.torchrl.LazyTensorStorage(ROWS))
        self._add = self.buffer.extend if lanes else self.buffer.add
        self.lanes = lanes or 1

    def add(self, leaves):
        self._add(tuple(map(torch.as_tensor, _with_next(leaves).values())))

    def newest(self):
        return self.buffer[: self.lanes][0].numpy()


class Flashbax:
    name = "Flashbax"

    def __init__(self, leaves: dict, lanes: int | None):
        buffer = peers.flashbax.make_item_buffer(ROWS, 1, 1, add_batches=bool(lanes))
        item = {name: leaf[0] if lanes else leaf for name, leaf in _with_next(leaves).items()}
        self.state = buffer.init(peers.jax.tree.map(peers.jnp.asarray, item))
        self._add = peers.jax.jit(buffer.add, donate_argnums=0)
        self.lanes = lanes or 1

    def add(self, leaves):
        self.state = self._add(self.state, _with_next(leaves))
        self.state.current_index.block_until_ready()

    def newest(self):
        return np.asarray(self.state.experience["next_obs"][0, : self.lanes])


def _race(work: str, ours, leaves: dict, lanes: int | None, glue, at_least: float, aim: float):
    """`glue(peer)` gives a function that adds one step to that peer. All write over memory that they have taken."""
    contenders = {OURS: ours}
    buffers = [kind(leaves, lanes) for kind in (StableBaselines, Cpprb, TorchRL, Flashbax)]
    contenders |= {buffer.name: glue(buffer) for buffer in buffers}
    for name in (OURS, "SB3", "cpprb") if lanes else (OURS, "SB3"):  # The others are too slow for it to matter.
        for _ in range(ROWS // (lanes or 1)):
            contenders[name]()
    times = race(contenders, rounds=21)
    for buffer in buffers:
        assert np.array_equal(buffer.newest().ravel()[:SIZE], leaves["obs"].ravel()[:SIZE]), buffer.name
    return against_peers(work, {}, at_least, times=times, aim=aim)


def _one_lane(label: str, traits: set[str], at_least: float, aim: float):
    leaves = leaves_of(traits)
    are_tensors = "tensors" in traits

    def as_given(leaf, is_observed=False):
        leaf = leaf.astype(np.float64) if is_observed and "float64" in traits else leaf
        return torch.tensor(leaf) if are_tensors else leaf.copy() if leaf.ndim else leaf.item()

    def by_agent(make):
        return {
            name: make(functools.partial(lambda i, leaf, *more: as_given(leaf[i], *more), i))
            for i, name in enumerate(NAMES)
        }

    actions = by_agent(lambda own: _tree(leaves, "action", "aim", own))
    observations = by_agent(lambda own: _tree(leaves, "obs", "position", lambda leaf: own(leaf, True)))
    rewards = by_agent(lambda own: own(leaves["reward"]))
    flags = dict.fromkeys(NAMES, False)
    infos = by_agent(lambda own: {"action_mask": own(leaves["mask"])} if "mask" in leaves else {})
    extras = by_agent(lambda own: {"log_prob": own(leaves["log_prob"])}) if "log_prob" in leaves else None
    state = as_given(leaves["state"], True) if "state" in leaves else None

    store = _store_for(leaves, None)
    store.begin(observations, infos, state=state)

    sources = {"action": actions, "aim": actions, "obs": observations, "position": observations}
    sources |= {"reward": rewards, "terminated": flags, "mask": infos, "log_prob": extras}
    stackers = {}
    for name in leaves.keys() - {"state"}:
        values = sources[name].values()
        first = next(iter(values))
        key = operator.itemgetter("action_mask" if name == "mask" else name) if isinstance(first, dict) else None
        is_tensor = are_tensors and name != "terminated"
        stack = _stack_tensors if is_tensor else functools.partial(np.array, dtype=leaves[name].dtype)
        stackers[name] = stack, key, values
    stackers = {name: stackers[name] for name in leaves if name in stackers}

    def glue(peer):
        def work():
            step = {name: stack(list(map(key, own) if key else own)) for name, (stack, key, own) in stackers.items()}
            if state is not None:
                step["state"] = np.asarray(state, np.float32)
            peer.add(step)

        return work

    def ours():
        store.add(actions, observations, rewards, flags, flags, infos, state=state, extras=extras)

    row = _race(f"`add` with {label}", ours, leaves, None, glue, at_least, aim)
    _check_store(store, leaves)
    return row


def _stack_tensors(tensors):
    return torch.stack(tensors).numpy()


def _many_lanes(label: str, traits: set[str]):
    """With some lanes, SB3 stores all of them and a flag. The others get the chosen rows."""
    leaves = leaves_of(traits, (LANES,))
    chosen = np.arange(LANES) % 4 < 3 if "some lanes" in traits else None
    store = _store_for(leaves, LANES)
    actions = _tree(leaves, "action", "aim", np.asarray)
    observations = _tree(leaves, "obs", "position", np.asarray)
    masks, state, present = map(leaves.get, ("mask", "state", "present"))
    extras = {"log_prob": leaves["log_prob"]} if "log_prob" in leaves else None
    rewards, flags = leaves["reward"], leaves["terminated"]
    store.begin_batch(observations, action_masks=masks, state=state, present=present)

    def ours():
        store.add_batch(
            actions,
            observations,
            rewards,
            flags,
            flags,
            action_masks=masks,
            state=state,
            extras=extras,
            present=present,
            lanes=chosen,
        )

    for_peers = leaves if chosen is None else {**leaves, "valid": chosen[:, None].repeat(AGENTS, 1)}

    def glue(peer):
        if chosen is None or peer.name == "SB3":
            return lambda: peer.add(for_peers)
        return lambda: peer.add({name: leaf[chosen] for name, leaf in for_peers.items()})

    row = _race(f"`add_batch` with {label}", ours, for_peers, LANES, glue, 1, 2)
    _check_store(store, {name: leaf[0] for name, leaf in leaves.items()})
    return row


def real_steps():
    traits = ("masks", "Dict observations", "extras", "state", "float64", "Dict actions")
    yield _one_lane("one float32 array", set(), 2, 3)
    for trait in traits:
        yield _one_lane(trait, {trait}, 2, 3)
    yield _one_lane("all six together", set(traits), 2, 3)
    yield _one_lane("tensors", {"tensors"}, 1, 2)


def real_batches():
    traits = ("masks", "state", "extras", "`present`", "some lanes")
    for trait in traits:
        yield _many_lanes(trait, {trait})
    yield _many_lanes("all five together", set(traits))
