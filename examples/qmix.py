"""QMIX, or VDN, with TD(λ) targets on whole joint episodes.

python examples/qmix.py --vdn --no-recurrent --steps 600000  # simple_spread
python examples/qmix.py --env two-step --steps 4000 --uniform [--vdn]

docs/results.md has the settings for Level-Based Foraging.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from gymnasium import spaces
from playing import Copies, baselines, epsilon_greedy, legal, run_name, use_one_core
from reporting import evaluation_seeds, report
from torch import nn

import marl_replay as mr


@dataclass
class Args:
    env: str = "mpe/simple_spread-v4"
    """A `pettingzoo.make` id, a Level-Based Foraging id, `module:callable` or two-step. Its agents must be alike."""
    env_kwargs: str = "{}"
    """Arguments of the environment, as JSON."""
    vdn: bool = False
    """Add the agents' values up instead of mixing them."""
    recurrent: bool = True
    """Give the agents a memory, and show them their previous action."""
    prioritized: bool = False
    """Draw episodes by their error."""
    uniform: bool = False
    """Explore uniformly throughout. Later rewards then say nothing of good play, so `lam` is taken as 0."""
    steps: int = 300_000
    """Environment steps, over all copies."""
    copies: int = 16
    seed: int = 0
    gamma: float = 0.85
    lam: float = 0.3
    reward_scale: float = 1.0
    """The learner multiplies the rewards by this."""
    capacity: int = 100_000
    batch_size: int = 16
    """Episodes per update."""
    updates_per_episode: float = 1.5
    hidden: int = 128
    learning_rate: float = 1.5e-3
    """It falls linearly to zero."""
    tau: float = 0.04
    explore: float = 0.04
    """The part of the run over which epsilon falls from 1 to its final value."""
    final_epsilon: float = 0.03
    eval_episodes: int = 200
    idle_action: int | None = 0
    """The action of the do-nothing baseline."""
    out: Path | None = None


def layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


class Agents(nn.Module):
    """One network for all agents, told which one it is."""

    def __init__(self, args: Args, agents: int, seen: int, actions: int) -> None:
        super().__init__()
        self.embed = layer(seen + actions * args.recurrent + agents, args.hidden)
        self.cell = nn.GRU(args.hidden, args.hidden, batch_first=True) if args.recurrent else None
        self.layers = None if args.recurrent else nn.Sequential(*(layer(args.hidden, args.hidden) for _ in range(2)))
        self.head = nn.Linear(args.hidden, 1 + actions)

    def forward(self, batch: mr.Batch, first, memory=None):
        """Action values `[A, B, time, actions]`, and the last memory. `latest()` counts as one position.

        `first`, `[A, B, time]`, says where a life begins.
        """
        parts = [batch.vector("obs")] + ([] if self.cell is None else [batch.prev_action])
        inputs = torch.cat(parts, -1)
        inputs = inputs if inputs.ndim == 4 else inputs[:, :, None]
        identity = torch.eye(len(inputs))[:, None, None].expand(*inputs.shape[:3], -1)
        features = self.embed(torch.cat([inputs, identity], -1))
        if self.cell is None:
            features = self.layers(features)
        else:
            outputs, memory = self.unroll(features.flatten(0, 1), first.flatten(0, 1), memory)
            features = features + outputs.view_as(features)
        value, advantages = self.head(features).tensor_split([1], -1)
        return value + advantages - advantages.mean(-1, keepdim=True), memory

    def unroll(self, features, first, memory):
        """The cell's outputs and its last memory. It runs in one piece up to where an agent joins."""
        joins = first[:, 1:].any(0).nonzero()[:, 0] + 1
        outputs = []
        for piece, is_first in zip(features.tensor_split(joins, 1), first.tensor_split(joins, 1), strict=True):
            output, memory = self.cell(piece, None if memory is None else memory * ~is_first[:, :1])
            outputs.append(output)
        return torch.cat(outputs, 1), memory


class Mixer(nn.Module):
    """The team's value: monotonic in each agent's, with weights that depend on the state.

    The paper makes them positive with `abs`. With softplus and softmax the mixer starts out close to a sum.
    """

    def __init__(self, agents: int, state: int, width: int = 32) -> None:
        super().__init__()
        self.first = nn.Linear(state, agents * width)
        self.second = nn.Linear(state, width)
        self.bias = nn.Linear(state, width)
        self.baseline = nn.Sequential(nn.Linear(state, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, values, state):
        weights = nn.functional.softplus(self.first(state)).unflatten(-1, (len(values), -1))
        hidden = nn.functional.elu((values.movedim(0, -1)[..., None] * weights).sum(-2) + self.bias(state))
        return (hidden * self.second(state).softmax(-1)).sum(-1) + self.baseline(state)[..., 0]


class Team(nn.Module):
    """Without a global state, the mixer sees all agents' observations."""

    def __init__(self, args: Args, store: mr.Store) -> None:
        super().__init__()
        agents = len(store.agents)
        seen = spaces.flatdim(store.observation_spaces[store.agents[0]])
        self.agents = Agents(args, agents, seen, int(store.action_spaces[store.agents[0]].n))
        self.state_field = "obs" if store.state_space is None else "state"
        state = agents * seen if store.state_space is None else spaces.flatdim(store.state_space)
        self.mixer = None if args.vdn else Mixer(agents, state)

    def mix(self, values, batch: mr.Batch, prefix: str = ""):
        return values.sum(0) if self.mixer is None else self.mixer(values, batch.flat(prefix + self.state_field))


class Learner:
    def __init__(self, args: Args, copies: Copies) -> None:
        self.args = args
        self.team_reward = copies.team_reward
        self.sampler = mr.JointSampler(
            copies.store,
            gamma=args.gamma,
            prev_action=args.recurrent,
            priority=mr.Priority() if args.prioritized else None,
            seed=args.seed,
            device="cpu",
        )
        self.team = Team(args, copies.store)
        self.target = copy.deepcopy(self.team)
        self.optimizer = torch.optim.Adam(self.team.parameters(), args.learning_rate, fused=True)

    def errors(self, batch: mr.Batch) -> torch.Tensor:
        """The team's, `[B, time]`, with 0 in padding."""
        whole = batch.trajectory  # One position longer, so that it ends in the final observation.
        values = self.team.agents(whole, whole.first)[0]
        taken = values[:, :, :-1].gather(-1, batch.action[..., None].long())[..., 0]
        with torch.no_grad():
            best = legal(values[:, :, 1:], batch.next_action_mask).argmax(-1, keepdim=True)
            after = self.target.agents(whole, whole.first)[0][:, :, 1:].gather(-1, best)[..., 0]
            next_value = self.target.mix(after * batch.next_alive, batch, "next_")
        lam = 0 if self.args.uniform else self.args.lam
        wanted = mr.lambda_return(batch, next_value, lam, reward=self.team_reward)
        return (self.team.mix(taken * batch.alive, batch) - wanted) * batch.valid

    def update(self, progress: float) -> None:
        args = self.args
        if args.prioritized:
            self.sampler.beta = 0.4 + 0.6 * progress
        batch = self.sampler.sample_episodes(args.batch_size, prioritized=args.prioritized)
        batch.reward *= args.reward_scale
        losses = self.errors(batch).square().sum(-1)  # Of each episode.
        if args.prioritized:
            self.sampler.update_priorities(batch.index, (losses / batch.valid.sum(-1)).sqrt())
            losses = losses * batch.weight
        self.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        self.optimizer.zero_grad()
        (losses.sum() / batch.valid.sum()).backward()
        nn.utils.clip_grad_norm_(self.team.parameters(), 10, foreach=True)
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.team.parameters(), strict=True):
                slow.lerp_(fast, args.tau)


class Player:
    """Acts for all agents in all lanes of one store."""

    def __init__(self, learner: Learner, store: mr.Store) -> None:
        self.agents = learner.team.agents
        self.sampler = learner.sampler.on(store)
        self.memory = None

    @torch.no_grad()
    def act(self, epsilon: float) -> dict:
        now = self.sampler.latest(lane=None)
        values, self.memory = self.agents(now, now.t[..., None] == 0, self.memory)
        return dict(zip(now.agents, epsilon_greedy(values[:, :, 0], now.action_mask, epsilon).tolist(), strict=True))


def main(args: Args) -> None:
    use_one_core(args.seed)
    env = "envs:TwoStep" if args.env == "two-step" else args.env
    copies = Copies(env, args.env_kwargs, args.copies, args.capacity, state=not args.vdn)
    learner = Learner(args, copies)

    player = Player(learner, copies.store)
    updates = 0
    for progress in copies.train(args.steps):
        epsilon = max(1 - (1 - args.final_epsilon) * progress / max(args.explore, 1e-9), args.final_epsilon)
        copies.step(player.act(1 if args.uniform else epsilon))
        while updates < args.updates_per_episode * len(copies.curve):
            learner.update(progress)
            updates += 1

    seeds = evaluation_seeds(args.seed, args.eval_episodes)
    trial = Copies(env, args.env_kwargs, copies=1, capacity=2)
    player = Player(learner, trial.store)
    greedy = trial.evaluate(lambda: (player.act(epsilon=0), None), seeds)
    results = {"greedy": greedy, **baselines(env, args.env_kwargs, seeds, args.idle_action)}
    report(args.out or run_name("vdn" if args.vdn else "qmix", args.env, args.seed), copies.curve, results)


if __name__ == "__main__":
    main(tyro.cli(Args))
