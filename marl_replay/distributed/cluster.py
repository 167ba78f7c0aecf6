"""The user's Ray."""

from typing import Any

from marl_replay.common import require


def running_ray() -> Any:
    """Ray, if it has been started. Any other call into it would start one."""
    ray = require("ray", "ray")
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running, and marl-replay never starts it. Call ray.init(...) first.")
    return ray


def answers(calls: dict[Any, Any], timeout: float) -> dict[Any, Any]:
    """The results of those calls whose shard is up and answers in time. What a call itself raises is raised."""
    ray = running_ray()
    results = {}
    ready = set(ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)[0]) if calls else ()
    for key, call in calls.items():
        try:
            if call in ready:
                results[key] = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError):
            pass
    return results
