"""MAPPO: proximal policy optimisation, with a critic that also sees the global state.

marl-replay train mappo                      # simple_spread
marl-replay train mappo --independent        # each critic sees only its agent's observation
marl-replay train mappo --recurrent --independent --env marl_replay.envs:Recall --steps 100000 --copies 32
marl-replay train mappo --env vmas/navigation --device cuda   # simulator, store and networks on the GPU

Agents with equal spaces share their networks, but for a part of the first layer.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import marl_replay as mr
from marl_replay.examples import common
from marl_replay.examples.common import needs


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "mappo"
    requires = (needs.discrete_actions, needs.acting_together)
    fixed = ("independent", "recurrent", "copies", "rollout", "hidden")

    device: str | None = None
    """A torch device for the networks, the store and VMAS."""
    independent: bool = False
    """Independent PPO, which needs no `state()`."""
    recurrent: bool = False
    """Give the policy a memory."""
    steps: int = 850_000
    """Environment steps, over all copies. They are rounded up to whole rollouts."""
    copies: int = 128
    rollout: int = 25
    """The steps of each copy between two rounds of updates."""
    chunk: int = 16
    """The steps through which a recurrent policy is trained at once."""
    gamma: float = 0.94
    lam: float = 0.75
    epochs: int = 5
    batch_size: int = 1200
    """Agents' steps per update."""
    clip: float = 0.2
    entropy: float = 0.01
    hidden: int = 128
    learning_rate: float = 2e-3
    """It falls linearly to zero."""

    @property
    def label(self) -> str:
        return self.labelled("ippo" if self.independent else "mappo")


class Body(nn.Module):
    """Two hidden layers. The first has a common part and a smaller one for each agent, so agents can take roles."""

    def __init__(self, agents: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, agents * hidden)
        with torch.no_grad():
            self.own.weight *= 0.3
        self.common = nn.Linear(inputs, hidden)
        self.hidden = hidden
        self.rest = nn.Sequential(
            nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.ReLU()
        )

    def forward(self, inputs: torch.Tensor, agent_index: torch.Tensor) -> torch.Tensor:
        """`inputs` are `[B, size]` or `[B, time, size]`, and `agent_index` is `[B]`."""
        for_each_agent = self.own(inputs).unflatten(-1, (-1, self.hidden))
        own = for_each_agent[torch.arange(len(inputs)), ..., agent_index, :]
        return self.rest(self.common(inputs) + own)


class Actor(nn.Module):
    def __init__(self, args: Args, agents: int, seen: int, actions: int) -> None:
        super().__init__()
        self.body = Body(agents, seen, args.hidden)
        self.cell = nn.GRUCell(args.hidden, args.hidden) if args.recurrent else None
        self.head = nn.Linear(args.hidden, actions)
        nn.init.normal_(self.head.weight, std=0.001)

    def forward(
        self, obs: torch.Tensor, agent_index: torch.Tensor, memory: Any, first: Any
    ) -> tuple[torch.Tensor, Any]:
        """The logits, and the memory after the last position. With a memory, `obs` and `first` have a time axis."""
        features = self.body(obs, agent_index)
        if self.cell is not None:
            outputs = []
            for position in range(obs.shape[1]):
                memory = self.cell(features[:, position], memory * ~first[:, position, None])
                outputs.append(memory)
            features = features + torch.stack(outputs, 1)
        return self.head(features), memory


class Critic(nn.Module):
    """Its outputs are in units of the recent targets' spread, so one learning rate suits any scale of reward."""

    def __init__(self, agents: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.body = Body(agents, inputs, hidden)
        self.head = nn.Linear(hidden, 1)
        self.mean = 0.0
        self.spread = 1.0

    def forward(self, batch: mr.Batch, prefix: str = "") -> torch.Tensor:
        inputs = batch.vector(prefix + "obs")
        if batch.state is not None:  # Scaled down, so that its many numbers do not drown the agent's own.
            inputs = torch.cat([inputs, 0.4 * batch.vector(prefix + "state")], -1)
        return self.mean + self.spread * self.head(self.body(inputs, batch.agent_index))[..., 0]

    def rescale(self, targets: torch.Tensor) -> None:
        self.mean += 0.05 * (targets.mean().item() - self.mean)
        self.spread += 0.05 * (targets.std(correction=0).item() + 1e-3 - self.spread)

    def get_extra_state(self) -> tuple[float, float]:
        return self.mean, self.spread

    def set_extra_state(self, state: tuple[float, float]) -> None:
        self.mean, self.spread = state


class Learner:
    """The networks of the agents that have equal spaces. Its rollouts have a lane for each of them in each copy."""

    def __init__(self, args: Args, store: mr.Store, agents: list[Any]) -> None:
        self.args = args
        self.choices = store.action_spaces[agents[0]]
        self.sampler = mr.AgentSampler(store, agents, gamma=args.gamma, seed=args.seed, device=args.device or "cpu")
        self.team = None
        """VMAS has no global state. There the critic sees all observations."""
        seen = spaces.flatdim(store.observation_spaces[agents[0]])
        state = 0 if store.state_space is None else spaces.flatdim(store.state_space)
        if args.is_vmas and not args.independent:
            self.team = mr.JointSampler(store, device=args.device or "cpu")
            state = sum(map(spaces.flatdim, store.observation_spaces.values()))
        self.actor = Actor(args, len(agents), seen, common.action_count(self.choices))
        self.critic = Critic(len(agents), seen + state, args.hidden)
        self.optimizer = torch.optim.Adam(
            [*self.actor.parameters(), *self.critic.parameters()], args.learning_rate, eps=1e-5, fused=True
        )

    def policy(self, batch: mr.Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probabilities of the actions taken, and the entropies."""
        memory = batch.extras["memory"][:, 0] if self.args.recurrent else None
        logits, _ = self.actor(batch.vector("obs"), batch.agent_index, memory, batch.first)
        log_probs = common.legal(logits, batch.action_mask).log_softmax(-1)
        return common.of_action(log_probs, batch.action, self.choices), -(log_probs.exp() * log_probs).sum(-1)

    def loss(self, part: mr.Batch) -> torch.Tensor:
        args = self.args
        log_prob, entropy = self.policy(part)
        ratio = (log_prob - part.extras["log_prob"]).exp()
        advantage = part.extras["advantage"]
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage)
        error = (self.critic(part) - part.extras["target"]) / self.critic.spread
        losses = 0.5 * error.square() - gain - args.entropy * entropy
        return losses[part.valid].mean() if args.recurrent else losses.mean()

    def update(self, progress: float) -> list[torch.Tensor]:
        """It gives the loss of each minibatch."""
        args = self.args
        try:
            batch = self.sampler.rollout()
        except mr.NotEnoughData:  # These agents were dead all the while.
            return []
        if self.team is not None:  # In VMAS all agents live equally long, so their lanes are laid out like the team's.
            team = self.team.rollout()
            batch.state = team.flat("obs").repeat(len(batch.agents), 1, 1)
            batch.next_state = team.flat("next_obs").repeat(len(batch.agents), 1, 1)
        with torch.no_grad():
            log_prob, _ = self.policy(batch)
            value = self.critic(batch)
            advantage = mr.gae(batch, value, self.critic(batch, "next_"), args.lam)
        target = advantage + value
        self.critic.rescale(target[batch.valid])
        spread, mean = torch.std_mean(advantage[batch.valid], correction=0)
        extras = {"log_prob": log_prob, "advantage": (advantage - mean) / (spread + 1e-8), "target": target}

        self.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        chunk = args.chunk if args.recurrent else None
        size = max(args.batch_size // (chunk or 1), 1)
        losses = []
        for part in batch.minibatches(size, epochs=args.epochs, chunk=chunk, **extras):
            loss = self.loss(part)
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.actor.parameters(), 0.5, foreach=True)
            self.optimizer.step()
            losses.append(loss.detach())
        return losses


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        self.learners = [Learner(args, copies.store, team) for team in common.alike_agents(copies.store)]
        self.weights = nn.ModuleList(learner.actor for learner in self.learners)
        self.samplers = [learner.sampler for learner in self.learners]
        self.parts = [part for own in self.learners for part in (own.actor, own.critic, own.optimizer, own.sampler)]
        self.parts += [learner.team for learner in self.learners if learner.team is not None]

    def replay_ratio(self) -> float:
        """A sampler gives each step once, and its learner goes over it in every epoch."""
        return super().replay_ratio() * self.args.epochs

    def player(self, copies: common.Copies) -> common.Player:
        samplers = {learner.actor: copies.sampler_like(learner.sampler) for learner in self.learners}
        lanes = copies.store.lanes
        memories = {actor: torch.zeros(len(own.agents) * lanes, self.args.hidden) for actor, own in samplers.items()}

        @torch.no_grad()
        def act(explore: float) -> common.Actions:
            """It also stores the memory that each agent had before its action."""
            actions: dict[Any, Any] = {}
            extras = {}
            for actor, sampler in samplers.items():
                now = sampler.latest(lane=None)
                shape = now.t.shape  # [agents, lanes]
                agent_index = torch.arange(shape[0]).repeat_interleave(shape[1])
                memory = memories[actor]
                obs = now.vector("obs").flatten(0, 1)[:, None]
                logits, memories[actor] = actor(obs, agent_index, memory, now.t.reshape(-1, 1) == 0)
                logits = common.legal(logits.view(*shape, -1), now.action_mask)
                chosen = torch.distributions.Categorical(logits=logits).sample() if explore else logits.argmax(-1)
                actions.update(zip(sampler.agents, chosen, strict=True))
                for agent, own in zip(sampler.agents, memory.view(*shape, -1), strict=True):
                    extras[agent] = {"memory": own}
            copies.set_extras(extras)
            return actions

        return act


def main(args: Args) -> None:
    run = common.Run(args)
    if args.device:
        torch.set_default_device(args.device)
    extras = {"memory": spaces.Box(-1, 1, (args.hidden,), np.float32)} if args.recurrent else None
    # Each step may end an episode, whose final observation takes a row.
    capacity = args.copies * (2 * args.rollout + 2)
    copies = run.copies(args.copies, capacity, state=not args.independent, extras=extras, device=args.device)
    if copies.store.state_space is None and not (args.independent or args.is_vmas) and len(copies.store.agents) > 1:
        print(f"{args.env} has no state_space, so each critic sees only its own agent's observation.")
    agents = run.keep(Agents(args, copies))

    player = agents.player(copies)
    copies.reset()
    for progress in run.train(args.steps):
        for _ in range(args.rollout):
            copies.step(player(1))
        run.log_losses([loss for learner in agents.learners for loss in learner.update(progress)])
    run.finish()


if __name__ == "__main__":
    main(common.read_args(Args))
