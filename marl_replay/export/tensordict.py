"""A batch in TorchRL's layout."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from marl_replay._util import names_in_words, require
from marl_replay.sampling import Batch
from marl_replay.store.spaces import Agent, Tree, map_tree

_STEPS = "steps_to_next_obs"
_TWINS = ("action_mask", "prev_action", "delayed_obs", "recent_actions", "augmented_obs")


def to_tensordict(batch: Batch, groups: Mapping[str, Sequence[Agent]] | None = None) -> Any:
    """A `TensorDict` of batch size `[B]`, or `[B, time]`, with the keys that TorchRL's losses read.

    One agent's fields stand at the root. Several agents' stand under their group's name, with the agent axis
    after the batch's. `groups` is by default TorchRL's: `adversary_0` and `adversary_1` form `adversary`.

    With `n_step`, `steps_to_next_obs` has each window's length, to which TorchRL's TD(0) target raises its gamma.
    It looks at the root, which can serve only one group; with several, give the estimator the group's key.
    """
    tensordict = require("tensordict", "tensordict")
    form = batch._held[0].form
    if batch.reward is None:
        raise ValueError("to_tensordict needs a batch of steps, not latest() or a trajectory.")
    batch = batch if batch._held[3] else batch.to("cpu")
    if not form.agent_axis or batch._member is not None:
        return tensordict.TensorDict(_agent_fields(batch), batch_size=batch.reward.shape)

    import torch

    lead = batch.reward.shape[1:]
    whole = tensordict.TensorDict(_team_fields(batch) if form.joint else {}, batch_size=lead)
    groups = groups or _by_prefix(batch.agents)
    for name, agents in groups.items():
        parts = [
            tensordict.TensorDict(_agent_fields(batch[agent], own=not form.joint), batch_size=lead) for agent in agents
        ]
        try:
            stacked: Any = torch.stack(parts, len(lead))
        except RuntimeError as error:
            raise ValueError(f"{names_in_words(agents)} differ in shape: put them in different groups=.") from error
        whole["next", name] = stacked.pop("next")
        whole[name] = stacked
        if len(groups) == 1 and _STEPS in stacked:
            whole[_STEPS] = stacked[_STEPS]
    if form.joint:
        over = ~(batch.next_alive & ~batch.truncated).any(0) & batch.alive.any(0)
        terminated = over & ~batch.next_alive.any(0)
        whole["next"].update(_flags(terminated, over & ~terminated))
    return whole


def _by_prefix(agents: list[Any]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for agent in agents:
        name = re.sub(r"_\d+$", "", agent) if isinstance(agent, str) else "agents"
        groups.setdefault(name, []).append(agent)
    return groups


def _keyed(tree: Tree) -> Tree:
    """A `TensorDict` has only string keys, so a Tuple's parts are "0", "1" and so on."""
    if isinstance(tree, dict | tuple):
        return {str(key): _keyed(part) for key, part in (tree.items() if isinstance(tree, dict) else enumerate(tree))}
    return tree


def _present(**fields: Tree) -> dict[str, Any]:
    return {name: _keyed(value) for name, value in fields.items() if value is not None}


def _flags(terminated: Any, truncated: Any) -> dict[str, Any]:
    return map_tree(
        lambda flag: flag[..., None], {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    )


def _draws(batch: Batch) -> dict[str, Any]:
    """What a whole draw has, repeated along a sequence's time."""
    fields = _present(
        index=batch.index, priority_weight=batch.weight, relabeled=batch.relabeled, agent_index=batch.agent_index
    )
    if batch.valid is None:
        return fields
    return {"valid": batch.valid, **{name: value[:, None].expand(batch.valid.shape) for name, value in fields.items()}}


def _agent_fields(batch: Batch, own: bool = True) -> dict[str, Any]:
    """`own`: the draws and the state are this agent's, not a team's."""
    now = _present(observation=batch.obs, action=batch.action, extras=batch.extras, mask=batch.alive)
    then = _present(observation=batch.next_obs, reward=batch.reward[..., None], discount=batch.discount[..., None])
    # An agent that did not act must not bootstrap, whoever joins in its place.
    then.update(_flags(batch.terminated if batch.alive is None else batch.terminated | ~batch.alive, batch.truncated))
    then.update(_present(mask=batch.next_alive))
    for name in _TWINS + ("state",) * own:
        now.update(_present(**{name: getattr(batch, name)}))
        then.update(_present(**{name: getattr(batch, f"next_{name}")}))
    if batch.first is not None:
        now["is_init"] = batch.first[..., None]
    if own:
        now.update(_draws(batch))
    if batch._held[0].form.n_step > 1:
        now[_STEPS] = batch._read("_window")[..., None].long()
    return {**now, "next": then}


def _team_fields(batch: Batch) -> dict[str, Any]:
    return {**_draws(batch), **_present(state=batch.state), "next": _present(state=batch.next_state)}
