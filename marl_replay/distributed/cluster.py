"""The user's Ray."""

import time
import warnings
from typing import Any

from marl_replay.common import require

_PAUSE_SECONDS = 0.5


def running_ray() -> Any:
    """Ray, if it has been started. Any other call into it would start one."""
    ray = require("ray", "ray")
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running, and marl-replay never starts it. Call ray.init(...) first.")
    return ray


class ShardUnavailable(RuntimeError):
    """A restarted shard cannot open its store yet. It tries again at its next call."""


def is_down(error: BaseException) -> bool:
    """Whether this is how a call fails when its shard has died or is restarting, as opposed to a refusal."""
    errors = running_ray().exceptions
    if isinstance(error, errors.RayTaskError):
        return isinstance(error.cause, ShardUnavailable)
    return isinstance(error, errors.RayActorError | errors.ObjectLostError) or _was_killed(error)


def _was_killed(error: BaseException) -> bool:
    errors = running_ray().exceptions
    return isinstance(error, errors.OutOfMemoryError | errors.NodeDiedError | errors.WorkerCrashedError)


def will_pass(error: BaseException) -> bool:
    """Whether to repeat a call that Ray has retried for as long as it would. If so, this first waits a moment."""
    passes = _was_killed(error) or isinstance(getattr(error, "cause", None), ShardUnavailable)
    if passes:
        warnings.warn(f"Waiting for a shard: {getattr(error, 'cause', type(error).__name__)}", stacklevel=1)
        time.sleep(_PAUSE_SECONDS)
    return passes


def answers(calls: dict[Any, Any], timeout: float) -> dict[Any, Any]:
    """The results of those calls whose shard is up and answers in time. What a call itself raises is raised."""
    ray = running_ray()
    results = {}
    ready = set(ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)[0]) if calls else ()
    for key, call in calls.items():
        try:
            if call in ready:
                results[key] = ray.get(call)
        except ray.exceptions.RayError as error:
            if not is_down(error):
                raise getattr(error, "cause", error) from None
    return results


def insist(method: str, arguments: dict[Any, Any]) -> list[Any]:
    """Call a method of some shards, each with its own argument, and wait for all of them through any restarts."""
    ray = running_ray()

    def call(shard: Any) -> Any:
        return getattr(shard, method).options(max_task_retries=-1).remote(arguments[shard])

    def result(shard: Any, pending: Any) -> Any:
        while True:
            try:
                return ray.get(pending)
            except ray.exceptions.RayError as error:
                if not will_pass(error):
                    raise
            pending = call(shard)

    return list(map(result, arguments, list(map(call, arguments))))
