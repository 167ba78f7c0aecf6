"""Action masks that come in infos. No space declares them, so the first `begin` settles their shape."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from marl_replay.store.core import Core
from marl_replay.store.layout import Layout
from marl_replay.store.spaces import Agent, array_space, to_numpy


def mask_space(example: Any, lead: int = 0) -> spaces.Space:
    """The space of masks like this one, without its `lead` leading axes."""
    if isinstance(example, dict):
        return spaces.Dict([(key, mask_space(part, lead)) for key, part in example.items()])
    if isinstance(example, tuple):
        return spaces.Tuple([mask_space(part, lead) for part in example])
    return array_space(to_numpy(example).shape[lead:], bool)


def settle_masks(core: Core, examples: Mapping[Agent, Any], lead: int = 0) -> None:
    """Give the store a mask for each agent if `examples`, with `lead` leading axes, or any space has one."""
    layout, schema = core.layout, core.layout.schema
    without = [agent for number, agent in enumerate(layout.agents) if layout.mask_in_obs(number) is None]
    examples = {agent: examples[agent] for agent in without if examples.get(agent) is not None}
    masks: dict[Agent, spaces.Space] = {}
    if examples or len(without) < len(layout.agents):
        for agent in without:
            space = schema.action_spaces[agent]
            peers = (other for other in (agent, *examples) if other in examples)
            if isinstance(space, spaces.Discrete):
                masks[agent] = array_space((int(space.n),), bool)
            elif alike := [other for other in peers if schema.action_spaces[other] == space]:
                masks[agent] = mask_space(examples[alike[0]], lead)
    if masks != schema.info_masks:
        core.adopt(Layout(replace(schema, info_masks=masks)))
