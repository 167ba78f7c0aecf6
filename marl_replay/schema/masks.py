"""Action masks that come in infos. No space declares them, so the first `begin` settles their shape."""

from collections.abc import Mapping

from gymnasium import spaces

from marl_replay.schema.schema import Schema
from marl_replay.schema.spaces import Agent, array_space
from marl_replay.schema.trees import Tree, to_numpy


def mask_space(example: Tree, lead: int = 0) -> spaces.Space:
    """The space of masks like this one, without its `lead` leading axes."""
    if isinstance(example, dict):
        return spaces.Dict([(key, mask_space(part, lead)) for key, part in example.items()])
    if isinstance(example, tuple):
        return spaces.Tuple([mask_space(part, lead) for part in example])
    return array_space(to_numpy(example).shape[lead:], bool)


def masks_from_examples(schema: Schema, examples: Mapping[Agent, Tree], lead: int = 0) -> dict[Agent, spaces.Space]:
    """The schema's `info_masks`. If any agent has a mask, each gets one whose shape can be told.

    `examples` are masks with `lead` leading axes, or None.
    """
    without = [agent for number, agent in enumerate(schema.agents) if schema.mask_in_obs(number) is None]
    examples = {agent: examples[agent] for agent in without if examples.get(agent) is not None}
    masks: dict[Agent, spaces.Space] = {}
    if not examples and len(without) == len(schema.agents):
        return masks
    for agent in without:
        space = schema.action_spaces[agent]
        peers = (other for other in (agent, *examples) if other in examples)
        if isinstance(space, spaces.Discrete):
            masks[agent] = array_space((int(space.n),), bool)
        elif alike := [other for other in peers if schema.action_spaces[other] == space]:
            masks[agent] = mask_space(examples[alike[0]], lead)
    return masks
