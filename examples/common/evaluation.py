"""The episodes on which a run is judged, and the baselines that play the same ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from tqdm import tqdm

import marl_replay as mr
from marl_replay.examples.common.arguments import RunArgs
from marl_replay.examples.common.copies import Copies, Player
from marl_replay.examples.common.games import Actions, Outcome

_MOST_CUT_OFF = 3


def evaluation_seeds(seed: int, episodes: int) -> range:
    """The environment seeds that every policy of a run meets. Runs with different seeds share none."""
    first = 1_000_000 * (seed + 1) % 2**31  # Some environments take only seeds of 32 bits.
    return range(first, first + episodes)


def _outcomes(trial: Copies, player_of: Callable[[int], Player], seeds: range) -> list[Outcome]:
    """Of one greedy episode for each seed. It gives up on an environment whose episodes do not end."""
    outcomes: list[Outcome] = []
    cut_off = 0
    for seed in tqdm(seeds[:: trial.store.lanes], desc="evaluating", unit="episode", leave=False, mininterval=1):
        outcomes += trial.play(player_of(seed), 0, seed)
        cut_off += outcomes[-1].is_cut_off
        if cut_off == _MOST_CUT_OFF:
            break
    if cut_off:
        tqdm.write(
            f"Warning: this policy played {len(outcomes)} episodes, and {cut_off} did not end within --eval-steps. "
            "Give the environment a time limit."
        )
    return outcomes


def scores(args: RunArgs, trial: Copies, player: Player, seeds: range) -> np.ndarray:
    return np.array([args.score(outcome) for outcome in _outcomes(trial, lambda _: player, seeds)])


def seat_of(trial: Copies, seed: int) -> Any:
    """The agent that is trained in a game against random ones. It moves on by one with each seed."""
    return trial.store.agents[seed % len(trial.store.agents)]


def among_others(trial: Copies, player: Player, seat: Any, others: Player) -> Player:
    """`player` acts for this one agent."""

    def act(explore: float) -> Actions:
        asked = trial.games[0].asked
        actions = {} if asked == [seat] else dict(others(explore))
        if seat in asked:
            actions[seat] = player(explore)[seat]
        return actions

    return act


def against_random(trial: Copies, player: Player, seeds: range) -> list[tuple[Any, Outcome]]:
    """Games of one greedy agent among random ones, each as that agent and the outcome."""
    others = random_player(trial, seeds.start)
    outcomes = _outcomes(trial, lambda seed: among_others(trial, player, seat_of(trial, seed), others), seeds)
    return [(seat_of(trial, seed), outcome) for seed, outcome in zip(seeds, outcomes, strict=False)]


class _LegalActions:
    def __init__(self, store: mr.Store) -> None:
        self._spaces: dict[Any, Any] = store.action_spaces
        self._samplers = {agent: mr.AgentSampler(store, agent, device="cpu") for agent in store.agents}
        self._lanes = store.lanes

    def __call__(self, agent: Any) -> list[np.ndarray]:
        """For each lane, the positions of the agent's legal actions."""
        masks = self._samplers[agent].latest(lane=None).action_mask
        if masks is None:
            return [np.arange(self._spaces[agent].n)] * self._lanes
        return [np.flatnonzero(mask) for mask in masks.numpy()]


def random_player(copies: Copies, seed: int) -> Player:
    """Every legal action is equally likely."""
    random = np.random.default_rng(seed)
    legal_actions = _LegalActions(copies.store)

    def any_action(agent: Any, space: spaces.Space) -> Any:
        if isinstance(space, spaces.Box):
            return random.uniform(space.low, space.high, (copies.store.lanes, *space.shape))
        return [random.choice(own) for own in legal_actions(agent)]

    return lambda _: {agent: any_action(agent, space) for agent, space in copies.store.action_spaces.items()}


def idle_player(copies: Copies, action: int) -> Player:
    """It takes `action`, or where that is illegal the first legal one. A continuous action is 0, within its bounds."""
    legal_actions = _LegalActions(copies.store)

    def nothing(agent: Any, space: Any) -> Any:
        if isinstance(space, spaces.Box):
            return [np.clip(0, space.low, space.high)] * copies.store.lanes
        position = action - int(space.start)
        return [position if position in own else own[0] for own in legal_actions(agent)]

    return lambda _: {agent: nothing(agent, space) for agent, space in copies.store.action_spaces.items()}


def baselines(args: RunArgs, trial: Copies, seeds: range) -> dict[str, np.ndarray]:
    players = {"random": random_player(trial, seeds.start)}
    if args.idle_action is not None:
        players["idle"] = idle_player(trial, args.idle_action)
    return {name: scores(args, trial, player, seeds) for name, player in players.items()}
