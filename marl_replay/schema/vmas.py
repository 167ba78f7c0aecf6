"""What a VMAS environment declares. VMAS itself is never imported."""

from typing import Any

from marl_replay.schema.spaces import Agent

NO_VMAS_STATE = 'VMAS has no global state. A central critic can read batch.flat("obs").'

_SIMULATOR = "Environment"
_VECTOR_WRAPPER = "GymnasiumVectorizedWrapper"


def _is_of_vmas(env: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("vmas.") for kind in type(env).__mro__)


def is_vmas(env: Any) -> bool:
    """Whether this is VMAS with many copies: itself, or in its `gymnasium_vec` wrapper, and maybe in further ones."""
    inner = env
    while inner is not None:
        if _is_of_vmas(inner, _VECTOR_WRAPPER):
            return True
        if _is_of_vmas(inner, _SIMULATOR):
            return not hasattr(env, "unwrapped")
        inner = getattr(inner, "__dict__", {}).get("env")
    return False


def simulator_of(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def vmas_spaces(env: Any) -> tuple[dict[Agent, Any], dict[Agent, Any]]:
    """The observation and action spaces of one copy, by the agents' own names."""
    simulator = simulator_of(env)
    if not simulator.terminated_truncated:
        raise ValueError(
            "This VMAS environment merges termination and truncation, so a time limit would look like a death. "
            "Make it with terminated_truncated=True."
        )
    names = [agent.name for agent in simulator.agents]
    if len(set(names)) < len(names):
        raise ValueError(f"This VMAS scenario gives several agents the same name: {names}.")

    def by_name(space: Any) -> dict[Agent, Any]:
        return {name: space[name if simulator.dict_spaces else number] for number, name in enumerate(names)}

    return by_name(simulator.observation_space), by_name(simulator.action_space)
