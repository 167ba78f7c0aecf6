"""A sampler's options. `Options` is their one definition: names, types, defaults and checks."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict, cast, get_args

from marl_replay.batch import Batch
from marl_replay.common import names_in_words, number_between, one_of, whole_number
from marl_replay.sampling.goals import Hindsight
from marl_replay.sampling.selectors import Priority, Selector
from marl_replay.schema import Agent, Schema

DEFAULT_GAMMA = 0.99
Transform: TypeAlias = Callable[[Batch], Batch]
_Check: TypeAlias = Callable[[str, Any], Any]


class _Option(NamedTuple):
    default: object
    check: _Check
    """Takes the option's name and a value, and returns the value to use. It is not asked about the default None."""


def _at_least(least: int) -> _Check:
    return lambda name, value: whole_number(name, value, least)


def _instance_of(kind: type) -> _Check:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise ValueError(f"{name} must be an mr.{kind.__name__} or None, but is {value!r}.")
        return value

    return check


def _delays(name: str, delay: Any) -> int | dict[Agent, int]:
    if isinstance(delay, Mapping):
        return {agent: whole_number(f"{name} of {agent!r}", steps, 0) for agent, steps in delay.items()}
    return whole_number(name, delay, 0)


def _function(name: str, value: object) -> object:
    if not callable(value):
        raise ValueError(f"{name} must be a function from Batch to Batch, or None, but is {value!r}.")
    return value


class Options(TypedDict, total=False):
    """The docstring of `Sampler` says what each means."""

    history: Annotated[int | None, _Option(None, _at_least(1))]
    padding: Annotated[Literal["zeros", "repeat"], _Option("zeros", lambda k, v: one_of(k, v, ("zeros", "repeat")))]
    n_step: Annotated[int, _Option(1, _at_least(1))]
    gamma: Annotated[float, _Option(DEFAULT_GAMMA, lambda k, v: number_between(k, v, 0, 1))]
    delay: Annotated[int | Mapping[Any, int] | None, _Option(None, _delays)]
    prev_action: Annotated[bool, _Option(False, lambda _, value: bool(value))]
    hindsight: Annotated[Hindsight | None, _Option(None, _instance_of(Hindsight))]
    priority: Annotated[Priority | None, _Option(None, _instance_of(Priority))]
    selector: Annotated[Selector | None, _Option(None, _instance_of(Selector))]
    transform: Annotated[Transform | None, _Option(None, _function)]
    stride: Annotated[int, _Option(1, _at_least(1))]
    return_to_go: Annotated[bool, _Option(False, lambda _, value: bool(value))]
    seed: Annotated[int | None, _Option(None, _at_least(0))]
    device: Annotated[Any, _Option(None, lambda _, device: device)]  # `Device` checks it, which imports torch.


_OPTIONS: dict[str, _Option] = {name: get_args(hint)[1] for name, hint in Options.__annotations__.items()}


def checked_options(owner: str, given: Mapping[str, Any]) -> Options:
    """All options: the given ones, checked, and the others' defaults. `owner` is the caller's name, for errors."""
    if unknown := given.keys() - _OPTIONS.keys():
        raise TypeError(f"{owner} has no option {names_in_words(unknown)}; it has {', '.join(_OPTIONS)}.")
    options = {}
    for name, option in _OPTIONS.items():
        value = given.get(name, option.default)
        options[name] = None if value is None and option.default is None else option.check(name, value)
    if options["selector"] is not None and options["priority"] is not None:
        raise ValueError("selector and priority both say how steps are chosen. Give only one of them.")
    if options["return_to_go"] and options["hindsight"] is not None:
        raise ValueError("return_to_go sums the stored rewards, so it does not work with the new goals of hindsight.")
    return cast(Options, options)


def changed_options(options: Options) -> dict[str, object]:
    return {name: value for name, value in options.items() if value != _OPTIONS[name].default}


def delay_of(options: Options, agent: Agent) -> int:
    delay = options["delay"]
    if not isinstance(delay, Mapping):
        return delay or 0
    if agent not in delay:
        raise ValueError(f"delay names {names_in_words(delay)}, but needs every agent: {agent!r} is missing.")
    return delay[agent]


def lookback_of(options: Options, agent: Agent) -> int:
    """How many rows before a step its fields reach."""
    return max((options["history"] or 1) - 1 + delay_of(options, agent), int(options["prev_action"]))


def check_against_store(options: Options, schema: Schema, agents: list[Any]) -> None:
    for agent in options["delay"] if isinstance(options["delay"], Mapping) else ():
        schema.number_of(agent)
    for agent in agents:
        if lookback_of(options, agent) >= schema.ring_size:
            raise ValueError(
                f"history and delay need {lookback_of(options, agent) + 1} rows of {agent!r}, but a lane has only "
                f"{schema.ring_size}. Raise the store's capacity."
            )
