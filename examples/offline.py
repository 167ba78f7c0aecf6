"""Independent conservative Q-learning (CQL) from a recording alone, and then online with a 50/50 mix.

python examples/offline.py                # It makes its own dataset of simple_spread first.
python examples/offline.py --dataset DIR  # Any checkpoint of --env, such as one from `marl-replay import`.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from gymnasium import spaces
from playing import Copies, baselines, epsilon_greedy, legal, run_name, use_one_core
from reporting import evaluation_seeds, report
from torch import nn
from tqdm import trange

import marl_replay as mr


@dataclass
class Args:
    env: str = "mpe/simple_spread-v4"
    """A `pettingzoo.make` id, a Level-Based Foraging id, or `module:callable`. Actions must be discrete."""
    env_kwargs: str = "{}"
    """Arguments of the environment, as JSON."""
    dataset: Path | None = None
    """A checkpoint to learn from. Without one, a teacher is trained briefly and recorded into the run's folder."""
    teacher_steps: int = 40_000
    dataset_steps: int = 50_000
    dataset_epsilon: float = 0.3
    """How often the recorded teacher acts at random."""
    updates: int = 8_000
    """For each agent, on the dataset alone."""
    conservatism: float = 1.0
    """The weight of the penalty on the values of actions that the dataset did not take. It is 0 online."""
    online_steps: int = 60_000
    steps_per_update: int = 8
    epsilon: float = 0.05
    copies: int = 8
    seed: int = 0
    n_step: int = 3
    gamma: float = 0.9
    batch_size: int = 256
    hidden: int = 64
    learning_rate: float = 2e-3
    """It falls linearly to zero in each phase."""
    tau: float = 0.02
    eval_episodes: int = 200
    idle_action: int | None = 0
    """The action of the do-nothing baseline."""
    out: Path | None = None


class Learner:
    """One agent's double Q-learning. `sampler` says how its inputs are built, on whichever store."""

    def __init__(self, args: Args, store: mr.Store, agent) -> None:
        self.args = args
        self.agent = agent
        seed = int(torch.randint(1_000_000, ()))
        self.sampler = mr.AgentSampler(store, agent, n_step=args.n_step, gamma=args.gamma, seed=seed, device="cpu")
        seen = spaces.flatdim(store.observation_spaces[agent])
        layers = [nn.Linear(seen, args.hidden), nn.ReLU(), nn.Linear(args.hidden, args.hidden), nn.ReLU()]
        self.q = nn.Sequential(*layers, nn.Linear(args.hidden, int(store.action_spaces[agent].n)))
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    def update(self, batch: mr.Batch, progress: float, conservatism: float = 0) -> None:
        with torch.no_grad():
            after = batch.vector("next_obs")
            best = legal(self.q(after), batch.next_action_mask).argmax(-1, keepdim=True)
            wanted = batch.reward + batch.discount * self.target(after).gather(-1, best)[:, 0]
        values = self.q(batch.vector("obs"))
        taken = values.gather(-1, batch.action[:, None].long())[:, 0]
        penalty = legal(values, batch.action_mask).logsumexp(-1) - taken
        self.optimizer.param_groups[0]["lr"] = self.args.learning_rate * (1 - progress)
        self.optimizer.zero_grad()
        ((taken - wanted).square() + conservatism * penalty).mean().backward()
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.q.parameters(), strict=True):
                slow.lerp_(fast, self.args.tau)


class Player:
    """Acts for all agents in all lanes of one store."""

    def __init__(self, learners: list[Learner], store: mr.Store) -> None:
        self.samplers = {learner: learner.sampler.on(store) for learner in learners}

    @torch.no_grad()
    def act(self, epsilon: float) -> dict:
        actions = {}
        for learner, sampler in self.samplers.items():
            now = sampler.latest(lane=None)
            actions[learner.agent] = epsilon_greedy(learner.q(now.vector()), now.action_mask, epsilon).tolist()
        return actions


def new_copies(args: Args, steps: int) -> Copies:
    """With room for all of these steps, even in episodes of one."""
    return Copies(args.env, args.env_kwargs, args.copies, capacity=2 * (steps + 2 * args.copies))


def train_online(args: Args, learners: list[Learner], sources: list, copies: Copies, steps: int, explore: float):
    """`sources` has each learner's sampler or mix. Epsilon falls from 1 during the part `explore` of the run."""
    player = Player(learners, copies.store)
    updates = 0
    for progress in copies.train(steps):
        copies.step(player.act(max(1 - progress / explore, args.epsilon) if explore else args.epsilon))
        while updates < copies.store.total_steps // args.steps_per_update:
            updates += 1
            for learner, source in zip(learners, sources, strict=True):
                if len(source) >= args.batch_size:
                    learner.update(source.sample(args.batch_size), progress)


def record_a_teacher(args: Args) -> mr.Store:
    copies = new_copies(args, args.teacher_steps)
    teachers = [Learner(args, copies.store, agent) for agent in copies.store.agents]
    train_online(args, teachers, [teacher.sampler for teacher in teachers], copies, args.teacher_steps, explore=0.3)

    copies = new_copies(args, args.dataset_steps)
    player = Player(teachers, copies.store)
    for _ in copies.train(args.dataset_steps):
        copies.step(player.act(args.dataset_epsilon))
    return copies.store


def evaluate(args: Args, learners: list[Learner], seeds: range) -> np.ndarray:
    trial = Copies(args.env, args.env_kwargs, copies=1, capacity=2)
    player = Player(learners, trial.store)
    return trial.evaluate(lambda: (player.act(epsilon=0), None), seeds)


def main(args: Args) -> None:
    use_one_core(args.seed)
    out = args.out or run_name("offline", args.env, args.seed)
    if args.dataset is None:
        record_a_teacher(args).save(out / "dataset")
    recording = mr.Store.load(args.dataset or out / "dataset", mmap=True)

    # The copy checks that the recording fits the environment, and leaves out any state and extras.
    copies = new_copies(args, args.online_steps)
    dataset = mr.Store(copies.store.observation_spaces, copies.store.action_spaces, recording.capacity)
    dataset.extend(recording)
    totals = np.array([sum(life.reward.sum() for life in episode.lives) for episode in recording.episodes()], float)
    results = {"dataset": totals if copies.team_reward == "sum" else totals / len(dataset.agents)}

    learners = [Learner(args, dataset, agent) for agent in dataset.agents]
    for learner in learners:
        learner.sampler.transform = mr.Normalize(learner.sampler.moments(), epsilon=0.1)
    for update in trange(args.updates, desc="offline", mininterval=1):
        for learner in learners:
            learner.update(learner.sampler.sample(args.batch_size), update / args.updates, args.conservatism)
    seeds = evaluation_seeds(args.seed, args.eval_episodes)
    results["greedy"] = evaluate(args, learners, seeds)

    mixes = [mr.Mix([learner.sampler, learner.sampler.on(copies.store)], [0.5, 0.5]) for learner in learners]
    train_online(args, learners, mixes, copies, args.online_steps, explore=0)
    results["online"] = evaluate(args, learners, seeds)
    report(out, copies.curve, results | baselines(args.env, args.env_kwargs, seeds, args.idle_action))


if __name__ == "__main__":
    main(tyro.cli(Args))
