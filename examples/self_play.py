"""One masked DQN plays all seats of a turn-based game, and learns from every player's steps.

marl-replay train self_play [--env classic/connect_four-v3]

The players must be opponents, and each must see the game from its own side.
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces

import marl_replay as mr
from marl_replay.examples import common
from marl_replay.examples.common import needs


@dataclass(kw_only=True)
class Args(common.RunArgs):
    name = "self_play"
    requires = (needs.players_in_turns, needs.discrete_actions, needs.alike_agents)
    fixed = ("hidden",)
    measure = "wins"

    env: str = "classic/tictactoe-v3"
    eval_episodes: int = 1_000
    steps: int = 40_000
    """Moves, of all players."""
    gamma: float = 0.9
    batch_size: int = 128
    hidden: int = 128
    learning_rate: float = 1e-3
    tau: float = 0.02
    epsilon: float = 0.4
    save: bool = False
    """Not needed: every run saves its store."""


class Agents(common.BaseAgents):
    def __init__(self, args: Args, copies: common.Copies) -> None:
        self.args = args
        store = copies.store
        self.random = np.random.default_rng(args.seed + store.total_steps)
        self.sampler = mr.AgentSampler(store, store.agents, gamma=args.gamma, seed=args.seed, device="cpu")
        self.choices = store.action_spaces[store.agents[0]]
        seen = store.observation_spaces[store.agents[0]]
        board = None
        if isinstance(seen, spaces.Dict) and set(seen.keys()) == {"observation", "action_mask"}:
            board = seen["observation"] if isinstance(seen["observation"], spaces.Box) else None
        self.has_board = board is not None
        self.q = common.mlp(spaces.flatdim(board or seen), args.hidden, common.action_count(self.choices))
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)
        self.weights = self.q
        self.samplers = [self.sampler]
        self.parts = [self.q, self.target, self.optimizer, self.sampler]

    def inputs(self, batch: mr.Batch, field: str) -> torch.Tensor:
        """A board comes without the mask beside it."""
        if not self.has_board:
            return batch.vector(field)
        board = getattr(batch, field)["observation"]
        return board.reshape(len(board), -1).float()

    def player(self, copies: common.Copies) -> common.Player:
        sampler = copies.sampler_like(self.sampler)

        @torch.no_grad()
        def act(epsilon: float) -> common.Actions:
            latest = sampler.latest(lane=None)
            actions = {}
            for agent in copies.games[0].asked:
                now = latest[agent]
                if epsilon and self.random.random() < epsilon:
                    moves = (
                        common.action_count(self.choices)
                        if now.action_mask is None
                        else np.flatnonzero(now.action_mask)
                    )
                    actions[agent] = [self.random.choice(moves)]
                else:
                    actions[agent] = [common.legal(self.q(self.inputs(now, "obs")), now.action_mask).argmax().item()]
            return actions

        return act

    def update(self) -> torch.Tensor:
        batch = self.sampler.sample(self.args.batch_size)  # next_obs is the same player's next turn.
        with torch.no_grad():
            after = self.inputs(batch, "next_obs")
            best = common.legal(self.q(after), batch.next_action_mask).argmax(-1, keepdim=True)
            wanted = batch.reward + batch.discount * self.target(after).gather(-1, best)[:, 0]
        taken = common.of_action(self.q(self.inputs(batch, "obs")), batch.action, self.choices)
        loss = common.descend(self.optimizer, (taken - wanted).square().mean(), self.args.learning_rate)
        common.soft_update(self.target, self.q, self.args.tau)
        return loss


def wins(trial: common.Copies, player: common.Player, seeds: range) -> list[bool]:
    """Whether the player earned more than each of its random opponents."""
    return [
        all(outcome.returns[seat] > own for agent, own in outcome.returns.items() if agent != seat)
        for seat, outcome in common.against_random(trial, player, seeds)
    ]


def main(args: Args) -> None:
    run = common.Run(args)
    copies = run.copies(1, capacity=args.steps + 100)
    agents = run.keep(Agents(args, copies))

    player = agents.player(copies)
    trial = run.trial()
    greedy = agents.player(trial)
    for progress in run.train(args.steps):
        if progress >= len(run.curve) / 20:
            share = np.mean(wins(trial, greedy, range(min(args.eval_episodes, 100))))
            run.curve.append([copies.store.total_steps, float(share)])
        copies.play(player, args.epsilon, seed=int(agents.random.integers(2**31)))
        if len(agents.sampler):
            run.log_losses([agents.update()])

    run.add_result("greedy", wins(trial, greedy, run.seeds))
    run.add_result("random", wins(trial, common.random_player(trial, args.seed), run.seeds))
    run.report()


if __name__ == "__main__":
    main(common.read_args(Args))
