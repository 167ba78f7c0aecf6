"""Recurrent QMIX, or VDN, on whole joint episodes with the global state.

python examples/qmix.py                      # simple_spread
python examples/qmix.py --env two-step --steps 4000 --uniform [--vdn]
"""

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import mpe2  # noqa: F401  Registers the mpe/... ids.
import numpy as np
import pettingzoo
import torch
import tyro
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import marl_replay as mr

sys.path.insert(0, str(Path(__file__).parents[1]))
from envs import TwoStep


@dataclass
class Args:
    env: str = "mpe/simple_spread-v4"
    """The word two-step, or the `pettingzoo.make` id of an environment with a state and agents that are alike."""
    vdn: bool = False
    """Add the agents' values up instead of mixing them."""
    uniform: bool = False
    """Explore uniformly throughout."""
    steps: int = 50_000
    seed: int = 0
    gamma: float = 0.9
    capacity: int = 100_000
    batch_size: int = 32
    """Episodes per update; there is one update per episode played."""
    hidden: int = 64
    learning_rate: float = 2e-3
    tau: float = 0.05
    eval_episodes: int = 200
    out: Path | None = None


class Agents(nn.Module):
    """One recurrent network for all agents, told which one it is."""

    def __init__(self, agents: int, seen: int, actions: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Linear(seen + actions, hidden)
        self.identity = nn.Parameter(torch.randn(agents, 1, 1, hidden) * 0.1)
        self.memory = nn.GRU(hidden, hidden, batch_first=True)
        self.head = nn.Linear(hidden, actions)

    def forward(self, obs, prev_action, memory=None):
        """`[A, B, time, ...]` to action values, and the memory after the last position."""
        inputs = (self.embed(torch.cat([obs.float(), prev_action], -1)) + self.identity).relu()
        features, memory = self.memory(inputs.flatten(0, 1), memory)
        return self.head(features.view_as(inputs) + inputs), memory


class Mixer(nn.Module):
    """The team's value: monotonic in each agent's, with weights that depend on the state.

    The paper makes them positive with `abs`. With softplus and softmax the mixer starts out close to a sum.
    """

    def __init__(self, agents: int, state: int, width: int = 32) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(state, agents * width), nn.Linear(state, width)
        self.bias = nn.Linear(state, width)
        self.baseline = nn.Sequential(nn.Linear(state, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, values, state):
        weights = nn.functional.softplus(self.first(state)).unflatten(-1, (len(values), -1))
        hidden = nn.functional.elu(torch.einsum("abt,btaw->btw", values, weights) + self.bias(state))
        return (hidden * self.second(state).softmax(-1)).sum(-1) + self.baseline(state)[..., 0]


class Team(nn.Module):
    def __init__(self, args: Args, store: mr.Store) -> None:
        super().__init__()
        seen, choices = store.observation_spaces[store.agents[0]], store.action_spaces[store.agents[0]]
        self.agents = Agents(len(store.agents), seen.shape[0], int(choices.n), args.hidden)
        self.mixer = None if args.vdn else Mixer(len(store.agents), store.state_space.shape[0])

    def mix(self, values, state):
        return values.sum(0) if self.mixer is None else self.mixer(values, state.float())


def loss_of(batch: mr.Batch, team: Team, target: Team) -> torch.Tensor:
    whole = batch.trajectory  # One position longer, so that it ends in the final observation.
    values = team.agents(whole.obs, whole.prev_action)[0]
    taken = values[:, :, :-1].gather(-1, batch.action[..., None])[..., 0]
    with torch.no_grad():
        best = values[:, :, 1:].argmax(-1, keepdim=True)
        after = target.agents(whole.obs, whole.prev_action)[0][:, :, 1:].gather(-1, best)[..., 0]
        future = target.mix(after * batch.next_alive, whole.state[:, 1:])
        wanted = batch.reward.mean(0) + batch.team_discount * future
    return (team.mix(taken * batch.alive, batch.state) - wanted)[batch.valid].square().mean()


@torch.no_grad()
def play(env, sampler: mr.JointSampler, team: Team | None, epsilon: float, seed: int | None = None) -> float:
    """One episode's return, averaged over the agents. Without a team, everyone does nothing."""
    env.reset(seed=seed)
    total, memory, actions = 0.0, None, [0] * len(sampler.agents)
    while env.agents:
        if team is not None:
            now = sampler.latest(lane=None)
            values, memory = team.agents(now.obs[:, :, None], now.prev_action[:, :, None], memory)
            values = torch.where(torch.rand_like(values[..., :1]) < epsilon, torch.rand_like(values), values)
            actions = values.argmax(-1).flatten().tolist()
        chosen = dict(zip(sampler.agents, actions, strict=True))
        total += sum(env.step({agent: chosen[agent] for agent in env.agents})[1].values()) / len(actions)
    return total


def report(out: Path, curve: list, results: dict[str, np.ndarray]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    np.savetxt(out / "curve.csv", curve, "%.7g", ",", header="step,return", comments="")
    summary = {name: [values.mean(), values.std(ddof=1) / len(values) ** 0.5] for name, values in results.items()}
    (out / "result.json").write_text(json.dumps(summary))
    axes = Figure(layout="tight").subplots(subplot_kw={"title": out.name, "xlabel": "steps", "ylabel": "return"})
    axes.plot(*np.transpose([chunk.mean(0) for chunk in np.array_split(curve, min(len(curve), 50))]))
    axes.figure.savefig(out / "curve.png")
    for name, (mean, error) in summary.items():
        print(f"{name:>7}: {mean:.2f} ± {error:.2f}")


def main(args: Args) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(args.seed)

    def make_env(capacity: int):
        env = TwoStep() if args.env == "two-step" else pettingzoo.make("parallel", args.env)
        return mr.record(env, capacity=capacity, state=True)

    env = make_env(args.capacity)
    sampler = mr.JointSampler(env.store, gamma=args.gamma, prev_action=True, seed=args.seed, device="cpu")
    team = Team(args, env.store)
    target = copy.deepcopy(team)
    optimizer = torch.optim.Adam(team.parameters(), args.learning_rate, fused=True)

    curve = []
    with tqdm(total=args.steps, unit="step", mininterval=1) as bar:
        while (step := env.store.total_steps) < args.steps:
            epsilon = 1 if args.uniform else max(1 - step / (0.3 * args.steps), 0.05)
            curve.append([step, play(env, sampler, team, epsilon, None if curve else args.seed)])
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.steps)
            optimizer.zero_grad()
            loss_of(sampler.sample_episodes(args.batch_size), team, target).backward()
            nn.utils.clip_grad_norm_(team.parameters(), 10)
            optimizer.step()
            with torch.no_grad():
                for slow, fast in zip(target.parameters(), team.parameters(), strict=True):
                    slow.lerp_(fast, args.tau)
            bar.set_postfix_str(f"return {np.mean([r for _, r in curve[-100:]]):.2f}", refresh=False)
            bar.update(env.store.total_steps - step)

    trial = make_env(2)
    watcher, seeds = sampler.on(trial.store), range(1_000_000, 1_000_000 + args.eval_episodes)
    policies = {"greedy": (team, 0), "random": (team, 1), "idle": (None, 0)}
    results = {name: np.array([play(trial, watcher, *policy, s) for s in seeds]) for name, policy in policies.items()}
    name = f"{'vdn' if args.vdn else 'qmix'}-{args.env.replace('/', '-')}-{args.seed}"
    report(args.out or Path("runs") / name, curve, results)


if __name__ == "__main__":
    main(tyro.cli(Args))
