"""Playing several copies of an environment side by side. The recording itself is one call of `mr.record` for each."""

import json
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

import gymnasium
import mpe2  # noqa: F401  Registers the mpe/... ids.
import numpy as np
import pettingzoo
import torch
from tqdm import tqdm

import marl_replay as mr

sys.path.append(str(Path(__file__).parents[1]))  # For the small environments in envs/.


def make_env(name: str, kwargs: str):
    """`name` is a `pettingzoo.make` id, a Level-Based Foraging id, or `module:callable`. `kwargs` is JSON."""
    if name.startswith("Foraging-"):
        return gymnasium.make(f"lbforaging:{name}", disable_env_checker=True, **json.loads(kwargs))
    if ":" in name:
        return pkgutil.resolve_name(name)(**json.loads(kwargs))
    return pettingzoo.make("parallel", name, **json.loads(kwargs))


def run_name(algorithm: str, env: str, seed: int) -> Path:
    return Path("runs") / f"{algorithm}-{env.replace('/', '-').replace(':', '-')}-{seed}"


def use_one_core(seed: int) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(seed)


class Copies:
    """Copies of an environment with discrete actions, each recorded into a lane of `store`.

    `state` asks for the global state too, if the environment has one.

    Attributes:
        team_reward: how the agents' rewards make the team's: "sum" in Level-Based Foraging, where all food is worth 1,
            and otherwise "mean".
        curve: for each finished episode, the steps so far and the team's return.
    """

    def __init__(self, name: str, kwargs: str, copies: int, capacity: int, state=False, extras=None, device=None):
        envs = [make_env(name, kwargs) for _ in range(copies)]
        self._has_tuples = isinstance(envs[0], gymnasium.Env)
        agents = [f"agent_{i}" for i in range(len(envs[0].action_space))] if self._has_tuples else None
        state = state and hasattr(envs[0], "state_space")
        self.store = mr.Store.for_env(
            envs[0], capacity, lanes=copies, agents=agents, state=state, extras=extras, device=device
        )
        for agent, space in self.store.action_spaces.items():
            if not isinstance(space, gymnasium.spaces.Discrete) or space.start:
                raise SystemExit(f"This example needs discrete actions from 0 on, but {agent!r} has {space}.")
        self._envs = [mr.record(env, store=self.store, lane=lane) for lane, env in enumerate(envs)]
        self._returns = [0.0] * copies
        self.team_reward = "sum" if self._has_tuples else "mean"
        self.curve: list[list[float]] = []

    def reset(self, seeds: list[int] | None = None) -> None:
        """Without `seeds`, they come from torch's random numbers."""
        for env, seed in zip(self._envs, seeds or torch.randint(1_000_000, (len(self._envs),)).tolist(), strict=True):
            env.reset(seed=seed)
        self._returns = [0.0] * len(self._envs)

    def step(self, actions: dict, extras: dict | None = None) -> None:
        """Step each copy, and reset those that end. `actions[agent]` and `extras[agent][name]` are by lane."""
        actions = {agent: own.tolist() if torch.is_tensor(own) else own for agent, own in actions.items()}
        for lane, env in enumerate(self._envs):
            if extras:
                env.set_extras({a: {name: x[lane] for name, x in own.items()} for a, own in extras.items()})
            if self._has_tuples:
                _, rewards, terminated, truncated, _ = env.step(tuple(own[lane] for own in actions.values()))
                self._returns[lane] += sum(rewards)
                is_over = terminated or truncated
            else:
                rewards = env.step({agent: actions[agent][lane] for agent in env.agents})[1]
                self._returns[lane] += sum(rewards.values()) / len(actions)
                is_over = not env.agents
            if is_over:
                self.curve.append([self.store.total_steps, float(self._returns[lane])])
                self._returns[lane] = 0.0
                env.reset()

    def train(self, steps: int):
        """Reset, and yield the part of the run that is done until it has `steps`. It shows a progress bar."""
        self.reset()
        with tqdm(total=steps, unit="step", mininterval=1) as bar:
            while bar.n < steps:
                yield bar.n / steps
                recent = [value for _, value in self.curve[-100:]]
                bar.set_postfix_str(f"return {sum(recent) / max(len(recent), 1):.2f}", refresh=False)
                bar.update(self.store.total_steps - bar.n)

    def evaluate(self, policy: Callable[[], tuple[dict, dict | None]], seeds: range) -> np.ndarray:
        """The return of one episode for each seed, on a single copy. `policy` gives the arguments of `step`."""
        for seed in tqdm(seeds, desc="evaluating", leave=False):
            self.reset([seed])
            finished = len(self.curve)
            while len(self.curve) == finished:
                self.step(*policy())
        return np.array(self.curve)[-len(seeds) :, 1]


def trial(name: str, kwargs: str, seeds: range, extras=None, device=None) -> Copies:
    """For `evaluate`."""
    return Copies(name, kwargs, copies=1, capacity=2, extras=extras, device=device)


def baselines(name: str, kwargs: str, seeds: range, idle_action: int | None) -> dict[str, np.ndarray]:
    """The returns of random legal play and, if there is an action for it, of doing nothing."""
    copy = trial(name, kwargs, seeds)
    samplers = {agent: mr.AgentSampler(copy.store, agent) for agent in copy.store.agents}
    random = np.random.default_rng(seeds.start)

    def any_action(agent) -> int:
        mask = samplers[agent].latest().action_mask
        return random.choice(copy.store.action_spaces[agent].n if mask is None else np.flatnonzero(mask))

    results = {"random": copy.evaluate(lambda: ({agent: [any_action(agent)] for agent in samplers}, None), seeds)}
    if idle_action is not None:
        results["idle"] = copy.evaluate(lambda: ({agent: [idle_action] for agent in samplers}, None), seeds)
    return results


def legal(scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Action values or logits, in which no illegal action can win."""
    return scores if mask is None else scores.masked_fill(~mask, -1e9)


def epsilon_greedy(values: torch.Tensor, mask: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    values = torch.where(torch.rand_like(values[..., :1]) < epsilon, torch.rand_like(values), values)
    return legal(values, mask).argmax(-1)
