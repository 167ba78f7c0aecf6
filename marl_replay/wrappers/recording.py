"""`record`: chooses the recorder for an environment, after checking that it can record it truthfully."""

from collections.abc import Iterable
from typing import Any

from marl_replay.common import names_in_words
from marl_replay.schema import NO_VMAS_STATE, Agent, Description, Kind, SpaceSpec, describe, kind_of, layers
from marl_replay.store import Store
from marl_replay.wrappers.aec import AECRecorder
from marl_replay.wrappers.asynchronous import AsynchronousRecorder
from marl_replay.wrappers.parallel import ParallelRecorder
from marl_replay.wrappers.single import SingleRecorder
from marl_replay.wrappers.tuples import TupleRecorder, TupleVectorRecorder
from marl_replay.wrappers.vector import GymnasiumVectorRecorder, SuperSuitVectorRecorder
from marl_replay.wrappers.vector_api import autoreset_mode
from marl_replay.wrappers.vmas import VmasRecorder, VmasVectorRecorder

_RECORDERS: dict[Kind, Any] = {
    Kind.PARALLEL: ParallelRecorder,
    Kind.AEC: AECRecorder,
    Kind.SINGLE: SingleRecorder,
    Kind.GYMNASIUM_VECTOR: GymnasiumVectorRecorder,
    Kind.SUPERSUIT_VECTOR: SuperSuitVectorRecorder,
    Kind.TUPLE: TupleRecorder,
    Kind.TUPLE_VECTOR: TupleVectorRecorder,
    Kind.VMAS: VmasRecorder,
    Kind.VMAS_VECTOR: VmasVectorRecorder,
}

_BLACK_DEATH = (
    "shows dead agents as living ones that see zeros, and hides how they ended. Record beneath that wrapper: "
    "put it around the recorder, and for many copies give each a lane with mr.record(env, store=store, lane=i)."
)
_SILENT_RESET = "resets without a flag, which would join episodes. Record beneath that wrapper."
_MISLEADING = {
    "black_death_par": f"SuperSuit's black_death_v3 {_BLACK_DEATH}",
    "BlackDeathParallelV4": f"BlackDeathParallelV4 {_BLACK_DEATH}",
    "MultiEpisodeEnv": f"MultiEpisodeEnv {_SILENT_RESET}",
    "MultiEpisodeParallelEnv": f"MultiEpisodeParallelEnv {_SILENT_RESET}",
    "turn_based_aec_to_parallel_wrapper": (
        "turn_based_aec_to_parallel lists every player as acting, though only one does. Record the AEC environment."
    ),
}


def record(
    env: Any,
    capacity: float | None = None,
    *,
    state: bool = False,
    agents: Iterable[Agent] | None = None,
    store: Store | None = None,
    lane: int = 0,
    **store_options: Any,
) -> Any:
    """Wrap an environment so that all it returns is also written to `.store`.

    Args:
        env: a PettingZoo parallel or AEC environment, a Gymnasium environment, a vector environment of Gymnasium or
            SuperSuit, or VMAS. The result is of the same kind, and returns what `env` does.
        capacity: rows per agent of a new store. Give either this or `store`.
        state: also record `env.state()`.
        agents: the agents to record, where the environment cannot name them or only some are wanted. For a
            Gymnasium environment with Tuple spaces, a name for each part.
        store: an existing store to write into.
        lane: the lane to write; for a vector environment, the first.
        **store_options: those of `Store`, for a new one. With `turn_based=True`, the agents of a parallel environment
            may act at different times.

    Returns:
        The recorder, which has `.store` and `.set_extras(extras)`. docs/recording.md has a recipe for each kind.

    Raises:
        ValueError: a wrapper underneath hides something that a replay needs. The message says what to change.

    Examples:
        >>> from marl_replay.envs import Counting  # Agent i sees [i, episode, step].
        >>> env = mr.record(Counting(agents=2), capacity=100)
        >>> observations, infos = env.reset()
        >>> _ = env.step({"agent_0": 0, "agent_1": 3})
        >>> batch = mr.AgentSampler(env.store, "agent_1").all()
        >>> batch.obs.tolist(), batch.action.tolist(), batch.next_obs.tolist()
        ([[1.0, 1.0, 0.0]], [3], [[1.0, 1.0, 1.0]])
    """
    kind = kind_of(env)
    for layer in layers(env):
        for wrapper in type(layer).__mro__:
            if wrapper.__name__ in _MISLEADING:
                raise ValueError(_MISLEADING[wrapper.__name__])
    if agents is not None and not isinstance(agents, str):
        agents = list(agents)
    if store is None:
        if capacity is None:
            raise ValueError("record needs a capacity for a new store, or an existing store=.")
        found = describe(env, agents)
        if kind is Kind.GYMNASIUM_VECTOR:
            autoreset_mode(env)  # It may refuse, so ask before a store is made.
        store = Store.for_env(env, capacity, state=state, agents=agents, **store_options)
    else:
        if store_options.get("turn_based") == store.turn_based:
            del store_options["turn_based"]
        if capacity is not None or store_options:
            given = ["capacity"] * (capacity is not None) + list(store_options)
            raise ValueError(f"{names_in_words(given)} cannot be set on an existing store.")
        nameless = not hasattr(env, "possible_agents") and kind not in (Kind.VMAS, Kind.VMAS_VECTOR)
        found = describe(env, store.agents if agents is None and nameless else agents)
    _check_fit(found, store, lane, state)
    recorder = AsynchronousRecorder if kind is Kind.PARALLEL and store.turn_based else _RECORDERS[found.kind]
    return recorder(env, store, int(lane), list(found.observation_spaces))


def _check_fit(found: Description, store: Store, lane: int, state: bool) -> None:
    schema = store.rings.schema
    if found.kind is not Kind.PARALLEL and store.turn_based != (found.kind is Kind.AEC):
        raise ValueError(f"This environment needs a store with turn_based={found.kind is Kind.AEC}.")
    if schema.checked_lane(lane) + found.copies > store.lanes:
        raise ValueError(f"{found.copies} copies from lane {lane} on do not fit the store's {store.lanes} lanes.")
    if state and store.state_space is None:
        raise ValueError("state=True needs a store with a state_space.")
    if found.kind in (Kind.VMAS, Kind.VMAS_VECTOR) and store.state_space is not None:
        raise ValueError(NO_VMAS_STATE)
    if found.kind in (Kind.GYMNASIUM_VECTOR, Kind.SUPERSUIT_VECTOR, Kind.TUPLE_VECTOR):
        if store.state_space is not None:
            raise ValueError("A vector environment hides state(). Record each copy into a lane: store=, lane=.")
        if list(found.observation_spaces) != store.agents:
            raise ValueError(f"A vector environment must have the store's agents, {names_in_words(store.agents)}.")
    for kind, spaces in (("obs", found.observation_spaces), ("action", found.action_spaces)):
        for agent, space in spaces.items():
            stored = schema.specs[kind][schema.number_of(agent)]
            if space is not stored.space and (offered := SpaceSpec(space)).signature != stored.signature:
                label = "observation" if kind == "obs" else kind
                raise ValueError(f"The {label} space of {agent!r} is {offered}, but the store's is {stored}.")
