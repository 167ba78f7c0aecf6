"""The fields that a batch can have. docs/semantics.md defines their values.

A field whose name begins with an underscore is *hidden*. Users never see it, and it is never moved to a device.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from marl_replay.schema import FREE, MASK

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Field:
    """A field's axes, and for a derived field how it is computed.

    Attributes:
        per_draw: it has no time axis, even if the batch has one. `BatchLayout.is_per_draw` has the exception.
        of_team: in a joint batch it has no agent axis.
        padding: its value at a position that holds no step.
        compute: gives the value from a batch's `FieldValues`, or None if the field does not apply.
        needs: the fields that `compute` reads. If one of them is None, so is this field.
        may_use: further fields that `compute` reads. They may be None, or a `ByAgent`.
        uses_spaces: `compute` reads the spaces or the delay of `layout.members[0]`.
    """

    name: str
    per_draw: bool = False
    of_team: bool = False
    padding: int = 0
    compute: Callable[[Any], Any] | None = None
    needs: tuple[str, ...] = ()
    may_use: tuple[str, ...] = ()
    uses_spaces: bool = False

    @property
    def is_hidden(self) -> bool:
        return self.name.startswith("_")

    def padding_of(self, leaf: Any) -> int:
        """The mask of a MultiBinary action is int8, and leaves the choice where there is no step."""
        return FREE if self.name.endswith(MASK) and str(leaf.dtype) in ("int8", "torch.int8") else self.padding

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.needs + self.may_use


NO_STEP = -1
BURN_IN = -2

_GATHERED = [
    Field("obs"),
    Field("action"),
    Field("reward"),
    Field("return_to_go"),
    Field("next_obs"),
    Field("terminated"),
    Field("truncated"),
    Field("discount"),
    Field("action_mask", padding=1),
    Field("next_action_mask", padding=1),
    Field("state", of_team=True),
    Field("next_state", of_team=True),
    Field("extras"),
    Field("index", per_draw=True, of_team=True, padding=NO_STEP),
    Field("source", per_draw=True, of_team=True),
    Field("weight", per_draw=True, of_team=True),
    Field("agent_index", per_draw=True),
    Field("relabeled", per_draw=True, of_team=True),
    Field("alive"),
    Field("next_alive"),
    Field("team_discount", of_team=True),
    Field("valid", of_team=True),
    Field("team_first", of_team=True),
    Field("delayed_obs"),
    Field("next_delayed_obs"),
    Field("recent_actions"),
    Field("next_recent_actions"),
    Field("_age", padding=-1),  # The steps since the life began, or -1 where the agent has no observation.
    Field("_prev_action"),  # As stored, not flattened.
    Field("_next_prev_action"),
]

FIELDS = {field.name: field for field in _GATHERED}
"""All fields by name. The files of `derived/` add theirs."""


def derived(
    name: str, *, needs: Sequence[str], may_use: Sequence[str] = (), **traits: Any
) -> Callable[[_Function], _Function]:
    """Make a function of a batch's `FieldValues` the field `batch.<name>`. The arguments are those of `Field`."""

    def register(compute: _Function) -> _Function:
        if not compute.__module__.startswith("marl_replay.batch.derived."):
            raise ValueError(f"The field {name!r} must be defined in a file of marl_replay/batch/derived/.")
        if name in FIELDS:
            raise ValueError(f"There is already a field {name!r}.")
        FIELDS[name] = Field(name, compute=compute, needs=tuple(needs), may_use=tuple(may_use), **traits)
        return compute

    return register


def check_field(field: Field, taken_names: Container[str]) -> None:
    """Refuse a field that cannot work. All fields must have been defined."""
    if field.name in taken_names:
        raise ValueError(f"A field cannot be named {field.name!r}, since a batch has a member of that name.")
    for name in field.inputs:
        if name not in FIELDS:
            raise ValueError(f"The field {field.name!r} is derived from {name!r}, but there is no such field.")
        if field.of_team and not FIELDS[name].of_team:
            raise ValueError(f"The team's field {field.name!r} cannot be derived from {name!r}, which is an agent's.")
