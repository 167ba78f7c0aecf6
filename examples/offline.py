"""Independent conservative Q-learning (CQL) from a recording alone, and then online with a 50/50 mix.

marl-replay train offline                # It makes its own dataset of simple_spread first.
marl-replay train offline --dataset DIR  # Any checkpoint of --env, such as one from `marl-replay import`.
"""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay.examples import common
from marl_replay.examples.common import needs
from marl_replay.schema import map_tree


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "offline"
    requires = (needs.discrete_actions,)
    fixed = ("dataset", "teacher_steps", "dataset_steps", "dataset_epsilon", "updates", "copies", "hidden")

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
    n_step: int = 3
    gamma: float = 0.9
    batch_size: int = 256
    hidden: int = 64
    learning_rate: float = 2e-3
    """It falls linearly to zero in each phase."""
    tau: float = 0.02

    def capacity(self, steps: int) -> int:
        """Room for all of these steps, even in episodes of one."""
        return 2 * (steps + 2 * self.copies)


class Learner(nn.Module):
    """One agent's double Q-learning. Its weights include the moments by which its observations are scaled."""

    def __init__(self, args: Args, store: mr.Store, agent: Any) -> None:
        super().__init__()
        self.args = args
        self.choices = store.action_spaces[agent]
        seed = int(torch.randint(1_000_000, ()))
        self.sampler = mr.AgentSampler(store, agent, n_step=args.n_step, gamma=args.gamma, seed=seed, device="cpu")
        self.moments: Any = None
        self.updates = 0
        self.q = common.mlp(
            spaces.flatdim(store.observation_spaces[agent]), args.hidden, common.action_count(self.choices)
        )
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    def normalize(self, moments: Any) -> None:
        self.moments = map_tree(torch.as_tensor, moments)
        self.sampler.transform = mr.Normalize(moments, epsilon=0.1)

    def get_extra_state(self) -> Any:
        return self.moments, self.updates

    def set_extra_state(self, state: Any) -> None:
        moments, self.updates = state
        if moments is not None:
            self.normalize(moments)

    def update(self, batch: mr.Batch, progress: float, conservatism: float = 0) -> torch.Tensor:
        with torch.no_grad():
            after = batch.vector("next_obs")
            best = common.legal(self.q(after), batch.next_action_mask).argmax(-1, keepdim=True)
            wanted = batch.reward + batch.discount * self.target(after).gather(-1, best)[:, 0]
        values = self.q(batch.vector("obs"))
        taken = common.of_action(values, batch.action, self.choices)
        penalty = common.legal(values, batch.action_mask).logsumexp(-1) - taken
        loss = ((taken - wanted).square() + conservatism * penalty).mean()
        loss = common.descend(self.optimizer, loss, self.args.learning_rate * (1 - progress))
        common.soft_update(self.target, self.q, self.args.tau)
        self.updates += 1
        return loss


class Agents(common.BaseAgents):
    """Without a dataset, they learn from their own play alone.

    Attributes:
        sources: what each learner draws from while it plays.
    """

    def __init__(self, args: Args, copies: common.Copies, dataset: mr.Store | None = None) -> None:
        self.args = args
        self.store = copies.store
        self.learners = [
            Learner(args, self.store if dataset is None else dataset, agent) for agent in self.store.agents
        ]
        self.weights = nn.ModuleList(self.learners)
        self.samplers = [learner.sampler for learner in self.learners]
        self.sources: list[Any] = self.samplers
        if dataset is not None:
            self.seen_in_dataset = [learner for learner in self.learners if len(learner.sampler)]
            if not self.seen_in_dataset:
                raise SystemExit("The dataset has no episode to learn from.")
            for learner in self.seen_in_dataset:
                learner.normalize(learner.sampler.moments())
            self.sources = [mr.Mix([sampler, sampler.on(self.store)], [0.5, 0.5]) for sampler in self.samplers]
        self.parts = [self.weights, *(learner.optimizer for learner in self.learners), *self.sources]

    def player(self, copies: common.Copies) -> common.Player:
        samplers = [copies.sampler_like(learner.sampler) for learner in self.learners]

        @torch.no_grad()
        def act(epsilon: float) -> common.Actions:
            actions = {}
            for agent, learner, sampler in zip(self.store.agents, self.learners, samplers, strict=True):
                now = sampler.latest(lane=None)
                actions[agent] = common.epsilon_greedy(learner.q(now.vector()), now.action_mask, epsilon)
            return actions

        return act

    def learn_offline(self, progress: float) -> list[torch.Tensor]:
        size = self.args.batch_size
        return [own.update(own.sampler.sample(size), progress, self.args.conservatism) for own in self.seen_in_dataset]

    def learn_online(self, steps_before: int, progress: float) -> list[torch.Tensor]:
        """The updates that are due for the steps since then."""
        args = self.args
        losses = []
        for _ in range(steps_before // args.steps_per_update, self.store.total_steps // args.steps_per_update):
            for learner, source in zip(self.learners, self.sources, strict=True):
                if len(source) >= args.batch_size:
                    losses.append(learner.update(source.sample(args.batch_size), progress))
        return losses

    def replay_ratio(self) -> float:
        """Over the dataset and the steps played since."""
        learner = self.seen_in_dataset[0]
        return learner.updates * self.args.batch_size / (learner.sampler.store.total_steps + self.store.total_steps)


def record_a_teacher(args: Args) -> mr.Store:
    copies = common.Copies.new(args, args.copies, args.capacity(args.teacher_steps))
    teachers = Agents(args, copies)
    player = teachers.player(copies)
    copies.reset()
    for progress in copies.until(args.teacher_steps, "teacher"):
        step = copies.store.total_steps
        copies.step(player(max(1 - progress / 0.3, args.epsilon)))
        teachers.learn_online(step, progress)

    copies = common.Copies.new(args, args.copies, args.capacity(args.dataset_steps))
    player = teachers.player(copies)
    copies.reset()
    for _ in copies.until(args.dataset_steps, "recording"):
        copies.step(player(args.dataset_epsilon))
    return copies.store


def main(args: Args) -> None:
    run = common.Run(args)
    if args.dataset is None and not args.resume:
        record_a_teacher(args).save(run.folder / "dataset")
    recording = mr.Store.load(args.dataset or run.folder / "dataset", mmap=True)

    # The copy checks that the recording fits the environment, and leaves out any state and extras.
    copies = run.copies(args.copies, args.capacity(args.online_steps))
    live = copies.store
    dataset = mr.Store(live.observation_spaces, live.action_spaces, recording.capacity, turn_based=live.turn_based)
    dataset.extend(recording)
    totals = [sum(life.reward.sum() for life in episode.lives) for episode in recording.episodes()]
    run.add_result("dataset", totals if copies.sums_rewards else [total / len(live.agents) for total in totals])

    agents = run.keep(Agents(args, copies, dataset))
    if "greedy" not in run.results:
        for progress in run.train(args.updates, lambda: agents.seen_in_dataset[0].updates, unit="update"):
            run.log_losses(agents.learn_offline(progress))
        run.evaluate()

    player = agents.player(copies)
    copies.reset()
    for progress in run.train(args.online_steps):
        step = live.total_steps
        copies.step(player(args.epsilon))
        run.log_losses(agents.learn_online(step, progress))
    run.finish("online")


if __name__ == "__main__":
    main(common.read_args(Args))
