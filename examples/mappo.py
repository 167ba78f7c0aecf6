"""MAPPO: proximal policy optimisation, with a critic that also sees the global state.

python examples/mappo.py                      # simple_spread
python examples/mappo.py --independent        # each critic sees only its agent's observation
python examples/mappo.py --recurrent --independent --env envs:Recall --steps 100000 --copies 32 --batch-size 600
python examples/mappo.py --env vmas/navigation --device cuda   # simulator, store and networks on the GPU

Agents with equal spaces share their networks, but for a part of the first layer.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import playing
import simulating
import torch
import tyro
from gymnasium import spaces
from playing import legal, run_name, use_one_core
from reporting import evaluation_seeds, report
from torch import nn

import marl_replay as mr


@dataclass
class Args:
    env: str = "mpe/simple_spread-v4"
    """A `pettingzoo.make` id, a Level-Based Foraging id, `vmas/SCENARIO`, or `module:callable`."""
    env_kwargs: str = "{}"
    """Arguments of the environment, as JSON."""
    device: str | None = None
    """A torch device for the networks, the store and VMAS."""
    independent: bool = False
    """Independent PPO, which needs no `state()`."""
    recurrent: bool = False
    """Give the policy a memory."""
    steps: int = 850_000
    """Environment steps, over all copies."""
    copies: int = 128
    rollout: int = 25
    """The steps of each copy between two rounds of updates."""
    chunk: int = 16
    """The steps through which a recurrent policy is trained at once."""
    seed: int = 0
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
    eval_episodes: int = 200
    idle_action: int | None = 0
    """The action of the do-nothing baseline."""
    out: Path | None = None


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

    def forward(self, inputs, agent_index):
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

    def forward(self, obs, agent_index, memory=None, first=None):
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

    def forward(self, batch: mr.Batch, prefix: str = ""):
        inputs = batch.vector(prefix + "obs")
        if batch.state is not None:  # Scaled down, so that its many numbers do not drown the agent's own.
            inputs = torch.cat([inputs, 0.4 * batch.vector(prefix + "state")], -1)
        return self.mean + self.spread * self.head(self.body(inputs, batch.agent_index))[..., 0]

    def rescale(self, targets: torch.Tensor) -> None:
        self.mean += 0.05 * (targets.mean().item() - self.mean)
        self.spread += 0.05 * (targets.std(correction=0).item() + 1e-3 - self.spread)


class Learner:
    """The networks of the agents that have equal spaces. Its rollouts have a lane for each of them in each copy."""

    def __init__(self, args: Args, store: mr.Store, agents: list) -> None:
        self.args = args
        self.sampler = mr.AgentSampler(store, agents, gamma=args.gamma, seed=args.seed, device=args.device or "cpu")
        self.team = None
        """Without a global state, the critic sees all observations."""
        seen = spaces.flatdim(store.observation_spaces[agents[0]])
        state = 0 if store.state_space is None else spaces.flatdim(store.state_space)
        if not (state or args.independent):
            self.team = mr.JointSampler(store, device=args.device or "cpu")
            state = sum(map(spaces.flatdim, store.observation_spaces.values()))
        self.actor = Actor(args, len(agents), seen, int(store.action_spaces[agents[0]].n))
        self.critic = Critic(len(agents), seen + state, args.hidden)
        self.optimizer = torch.optim.Adam(
            [*self.actor.parameters(), *self.critic.parameters()], args.learning_rate, eps=1e-5, fused=True
        )

    def policy(self, batch: mr.Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probabilities of the actions taken, and the entropies."""
        memory = batch.extras["memory"][:, 0] if self.args.recurrent else None
        logits, _ = self.actor(batch.vector("obs"), batch.agent_index, memory, batch.first)
        log_probs = legal(logits, batch.action_mask).log_softmax(-1)
        return log_probs.gather(-1, batch.action[..., None].long())[..., 0], -(log_probs.exp() * log_probs).sum(-1)

    def loss(self, part: mr.Batch) -> torch.Tensor:
        args = self.args
        log_prob, entropy = self.policy(part)
        ratio = (log_prob - part.extras["log_prob"]).exp()
        advantage = part.extras["advantage"]
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage)
        error = (self.critic(part) - part.extras["target"]) / self.critic.spread
        losses = 0.5 * error.square() - gain - args.entropy * entropy
        return losses[part.valid].mean() if args.recurrent else losses.mean()

    def update(self, progress: float) -> None:
        args = self.args
        try:
            batch = self.sampler.rollout()
        except mr.NotEnoughData:  # These agents were dead all the while.
            return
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
        for part in batch.minibatches(
            max(args.batch_size // (chunk or 1), 1), epochs=args.epochs, chunk=chunk, **extras
        ):
            self.optimizer.zero_grad()
            self.loss(part).backward()
            nn.utils.clip_grad_norm_(self.actor.parameters(), 0.5, foreach=True)
            self.optimizer.step()


class Player:
    """Acts for all agents in all lanes of one store."""

    def __init__(self, args: Args, learners: list[Learner], store: mr.Store, greedy: bool) -> None:
        self.greedy = greedy
        self.samplers = {learner.actor: learner.sampler.on(store) for learner in learners}
        self.memories = {
            actor: torch.zeros(len(sampler.agents) * store.lanes, args.hidden)
            for actor, sampler in self.samplers.items()
        }

    @torch.no_grad()
    def __call__(self) -> tuple[dict, dict]:
        """Each agent's actions by lane, and the memory that it had before them."""
        actions = {}
        extras = {}
        for actor, sampler in self.samplers.items():
            now = sampler.latest(lane=None)
            shape = now.t.shape  # [agents, lanes]
            agent_index = torch.arange(shape[0]).repeat_interleave(shape[1])
            memory = self.memories[actor]
            obs = now.vector("obs").flatten(0, 1)[:, None]
            logits, self.memories[actor] = actor(obs, agent_index, memory, now.t.reshape(-1, 1) == 0)
            logits = legal(logits.view(*shape, -1), now.action_mask)
            chosen = logits.argmax(-1) if self.greedy else torch.distributions.Categorical(logits=logits).sample()
            actions.update(zip(sampler.agents, chosen, strict=True))
            if actor.cell is not None:
                for agent, own in zip(sampler.agents, memory.view(*shape, -1), strict=True):
                    extras[agent] = {"memory": own}
        return actions, extras


def main(args: Args) -> None:
    use_one_core(args.seed)
    if args.device:
        torch.set_default_device(args.device)
    world = simulating if args.env.startswith(simulating.PREFIX) else playing
    extras = {"memory": spaces.Box(-1, 1, (args.hidden,), np.float32)} if args.recurrent else None
    # Each step may end an episode, whose final observation takes a row.
    capacity = args.copies * (2 * args.rollout + 1)
    copies = world.Copies(args.env, args.env_kwargs, args.copies, capacity, not args.independent, extras, args.device)
    store = copies.store
    if store.state_space is None and not args.independent and world is playing:
        raise SystemExit(f"{args.env} has no global state for the critics. Add --independent.")
    alike: dict = {}
    for agent in store.agents:
        alike.setdefault(repr((store.observation_spaces[agent], store.action_spaces[agent])), []).append(agent)
    learners = [Learner(args, store, agents) for agents in alike.values()]

    player = Player(args, learners, store, greedy=False)
    for progress in copies.train(args.steps):
        for _ in range(args.rollout):
            copies.step(*player())
        for learner in learners:
            learner.update(progress)

    seeds = evaluation_seeds(args.seed, args.eval_episodes)
    trial = world.trial(args.env, args.env_kwargs, seeds, extras, args.device)
    greedy = trial.evaluate(Player(args, learners, trial.store, greedy=True), seeds)
    results = {"greedy": greedy, **world.baselines(args.env, args.env_kwargs, seeds, args.idle_action)}
    report(args.out or run_name("ippo" if args.independent else "mappo", args.env, args.seed), copies.curve, results)


if __name__ == "__main__":
    main(tyro.cli(Args))
