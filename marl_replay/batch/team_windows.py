"""The root `steps_to_next_obs` of a joint `TensorDict`. Importing this imports torch."""

import torch


class TeamWindows(torch.Tensor):
    """One window length for each draw, `[..., 1]`, which also serves for each agent of the draw.

    TorchRL reads this one key for every loss, as `steps.view_as(reward)`. That reward is the team's `[..., 1]` in a
    mixer's loss, and a group's `[..., agents, 1]` in the others. No plain tensor can be viewed as both.
    """

    def view_as(self, other: torch.Tensor) -> torch.Tensor:
        plain = self.as_subclass(torch.Tensor)
        if other.numel() == plain.numel():
            return plain.view_as(other)
        return plain.reshape(*plain.shape, *[1] * (other.ndim - plain.ndim)).expand_as(other)


torch.serialization.add_safe_globals([TeamWindows])
