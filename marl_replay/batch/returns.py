"""Returns and advantages along a batch's time axis."""

import numbers
from typing import Any

import numpy as np

from marl_replay.batch import arrays, recursion
from marl_replay.batch.arrays import Array
from marl_replay.batch.batch import Batch, values_of
from marl_replay.common import names_in_words, number_between, one_of, whole_number
from marl_replay.schema import to_numpy


def lambda_return(
    batch: Batch,
    next_value: Array,
    lam: float | Array,
    *,
    reward: Array | str | None = None,
    horizon: int | None = None,
) -> Array:
    """The TD(λ) target of each position of a batch with a time axis and `n_step=1`:

        G[t] = reward[t] + discount[t] * (next_value[t] + goes_on[t] * lam * (G[t+1] - next_value[t]))

    `goes_on[t]` says that position `t+1` holds the next step of the same life. So a time limit bootstraps from the
    final observation, a death does not, and nothing flows between episodes.
    See docs/on-policy.md#advantages-and-minibatches.

    Args:
        next_value: the value of `next_obs`, shaped like `reward`. It is ignored where the discount is 0. On a joint
            batch, values without the agent axis are the team's: the discount is then `team_discount`, and `goes_on`
            follows the team's episode.
        lam: a number from 0 to 1, or an array shaped like the values, where `lam[t]` weighs the link to `t+1`.
        reward: an array shaped like the values, to use instead of the batch's. The team's values need it, and also
            take "sum", or "mean" over those `alive`.
        horizon: look at most so many steps ahead. With `lam=1` that gives n-step targets.

    Returns:
        float32 without gradient, an array or a tensor as `next_value` is. It is 0 in padding and for an agent that is
        not `alive`, whatever the values are there.

    Examples:
        >>> batch = mr.AgentSampler(store, "a", gamma=0.5).rollout()  # The rewards are 1, 2 and 3.
        >>> mr.lambda_return(batch, np.full((1, 3), 10), lam=1).tolist()
        [[4.0, 6.0, 8.0]]
    """
    horizon = None if horizon is None else whole_number("horizon", horizon, 1)
    steps = _Steps(batch, next_value)
    reward = steps.reward(reward)
    lam = steps.lam_of_links(lam)
    own = reward + steps.future * (1 - lam)
    return steps.as_given(recursion.solve(own, steps.discount * lam, reward + steps.future, horizon))


def gae(
    batch: Batch, value: Array, next_value: Array, lam: float | Array, *, reward: Array | str | None = None
) -> Array:
    """Each position's generalised advantage estimate. `value` is that of `obs`, and the rest as in `lambda_return`:

        A[t] = reward[t] + discount[t] * next_value[t] - value[t] + goes_on[t] * discount[t] * lam * A[t+1]

    Returns:
        float32 without gradient, shaped like the values. It is 0 in padding and for an agent that is not `alive`.

    Examples:
        >>> batch = mr.AgentSampler(store, "a", gamma=0.5).rollout()  # The rewards are 1, 2 and 3.
        >>> value = np.full((1, 3), 10)
        >>> mr.gae(batch, value, value, lam=1).tolist()
        [[-6.0, -4.0, -2.0]]
    """
    steps = _Steps(batch, next_value)
    errors = steps.reward(reward) + steps.future - steps.where_real("value", value)
    return steps.as_given(recursion.solve(errors, steps.discount * steps.lam_of_links(lam)))


class _Steps:
    """A batch's steps, an agent's or the team's as the values are. All is NumPy, unless the values are on a device.

    Attributes:
        discount, future: float32, and 0 where there is no step. `future` is the discounted `next_value`.
    """

    def __init__(self, batch: Batch, next_value: Array) -> None:
        self._values = values = values_of(batch)
        layout = values.layout
        if not (values.has_time and layout.has_steps):
            raise ValueError("A return needs steps along a time axis: a rollout, sequences or episodes.")
        if layout.n_step != 1:
            raise ValueError(f"A return needs a batch with n_step=1, not {layout.n_step}. horizon= limits the steps.")
        self._gives_tensor = arrays.is_tensor(next_value)
        self._device_tensor = next_value if self._gives_tensor and next_value.device.type != "cpu" else None
        next_value = self._array("next_value", next_value)
        self._has_team = layout.joint and layout.agent_axis
        self._is_teams = self._has_team and tuple(next_value.shape) == values.shape
        self._shape = values.shape if self._is_teams else values.leading_shape("reward")

        self._is_real = self._flags("valid")
        if self._is_teams:
            self._is_real = self._is_real & self._flags("alive").any(0)
            self._goes_on = self._is_real & _at_next(self._is_real & ~self._flags("team_first"))
        else:
            self._is_real = self._is_real & self._flags("alive") if layout.joint else self._is_real
            ends = self._flags("terminated") | self._flags("truncated")
            self._goes_on = self._is_real & ~ends & _at_next(self._is_real & ~self._flags("first"))
        name = "team_discount" if self._is_teams else "discount"
        self.discount = self.where_real(name, values[name])
        self.future = self.discount * _only(self.discount != 0, self._shaped("next_value", next_value))

    def _array(self, name: str, given: Any) -> Array:
        if self._device_tensor is not None and arrays.is_tensor(given):
            return arrays.like(given.detach(), self._device_tensor)
        array = to_numpy(given)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be an array or a tensor of numbers, but is a {type(given).__name__}.")
        return arrays.like(array, self._device_tensor)

    def _field(self, name: str) -> Array:
        array = self._array(name, self._values[name])
        if tuple(array.shape) != self._values.leading_shape(name):
            raise self._values.lacks_axes(name, array)
        return array

    def _flags(self, name: str) -> Array:
        return arrays.as_bool(self._field(name))

    def _shaped(self, name: str, given: Any) -> Array:
        """As float32, after checking that it has the values' shape."""
        array = self._array(name, given)
        shape = tuple(array.shape)
        if shape == self._shape:
            return arrays.as_float32(array)
        wanted = f"that of next_value, {self._shape}"
        allowed = [self._shape]
        if name == "next_value":
            wanted = f"that of reward, {self._shape}"
            if self._has_team:
                wanted += f", or the team's, {self._values.shape}"
                allowed.append(self._values.shape)
        advice = " Drop its last axis with squeeze(-1)." if shape[-1:] == (1,) and shape[:-1] in allowed else ""
        raise ValueError(
            f"{name} of {names_in_words(self._values.layout.agents)} has shape {shape}, but needs {wanted}.{advice}"
        )

    def where_real(self, name: str, given: Any) -> Array:
        """An array shaped like the values, with 0 where there is no step."""
        return _only(self._is_real, self._shaped(name, given))

    def reward(self, given: Array | str | None) -> Array:
        if given is None and self._is_teams:
            raise ValueError(
                'Values without the agent axis are the team\'s, so they need its reward: reward="mean" if the agents '
                'share one, reward="sum" if each has its own part, or an array.'
            )
        if not isinstance(given, str):
            return self.where_real("reward", self._values["reward"] if given is None else given)
        if not self._is_teams:
            raise ValueError(f"reward={given!r} is for the team's values: [B, time], on a batch of a JointSampler.")
        alive = self._flags("alive")
        total = _only(alive, arrays.as_float32(self._field("reward"))).sum(0)
        if one_of("reward", given, ("sum", "mean")) == "mean":
            total = total / arrays.as_float32(alive.sum(0)).clip(min=1)
        return _only(self._is_real, total)

    def lam_of_links(self, lam: float | Array) -> Array:
        """`goes_on * lam`, and 0 where the discount is."""
        is_linked = self._goes_on & (self.discount != 0)
        if isinstance(lam, numbers.Number | str | None):
            return arrays.as_float32(is_linked) * number_between("lam", lam, 0, 1)
        lam = self._array("lam", lam)
        if lam.ndim:
            return _only(is_linked, self._shaped("lam", lam))
        if not arrays.is_tensor(lam):  # Reading a number on a device would wait for it.
            number_between("lam", lam.item(), 0, 1)
        return _only(is_linked, arrays.as_float32(lam))

    def as_given(self, result: Array) -> Array:
        return arrays.as_tensor(result) if self._gives_tensor else result


def _only(keep: Array, array: Array) -> Array:
    """A new array, with 0 where `keep` is false."""
    return array.where(keep, 0) if arrays.is_tensor(array) else np.where(keep, array, np.float32(0))


def _at_next(flags: Array) -> Array:
    """Each position's successor's flag. The last has none."""
    return arrays.padded(flags[..., 1:], -1, flags.shape[-1], False)
