"""Copies of an environment side by side, each recorded into a lane of one store."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import gymnasium
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from tqdm import tqdm

import marl_replay as mr
from marl_replay.environments import parse_options
from marl_replay.examples.common import simulator
from marl_replay.examples.common.arguments import RunArgs
from marl_replay.examples.common.games import Actions, Game, Outcome, game_of
from marl_replay.schema import has_parts_for_agents

_MOST_RESETS = 1000

AnySampler = TypeVar("AnySampler", bound=mr.Sampler)
Player = Callable[[float], Actions]
"""Acts for all agents in all lanes. Its argument says how much to explore, and with 0 it is greedy."""


def store_options(args: RunArgs, env: Any) -> dict[str, Any]:
    """What `Store.for_env` cannot tell from the environment itself."""
    if isinstance(env, pettingzoo.ParallelEnv):
        return {"turn_based": args.turn_based}
    if isinstance(env, pettingzoo.AECEnv):
        return {}
    if not isinstance(env, gymnasium.Env):
        raise SystemExit(
            f"{args.env} gives a {type(env).__name__}. It must give one environment that derives from "
            "pettingzoo.ParallelEnv, pettingzoo.AECEnv or gymnasium.Env. The example makes the copies itself."
        )
    if args.turn_based:
        raise SystemExit(f"--turn-based is for PettingZoo, but {args.env} is a Gymnasium environment.")
    if has_parts_for_agents(env.observation_space, env.action_space):
        return {"agents": [f"agent_{i}" for i in range(len(env.action_space))]}  # type: ignore[arg-type]
    return {}


def _loaded(folder: Path, capacity: int, **options: Any) -> mr.Store:
    """It grows if the run now needs more room."""
    store = mr.Store.load(folder, **options)
    return mr.Store.load(folder, capacity=capacity, **options) if capacity >= store.capacity + store.lanes else store


class Copies:
    """Players give a discrete action by its position from 0 on, and a continuous one as a flat vector.

    Attributes:
        curve: for each episode that `step` has finished, the steps so far and its score.
    """

    def __init__(self, args: RunArgs, store: mr.Store, games: list[Game]) -> None:
        self.store = store
        self.games = games
        self.curve: list[list[float]] = []
        self._args = args
        self._action_spaces = store.action_spaces

    @classmethod
    def new(
        cls,
        args: RunArgs,
        count: int,
        capacity: int,
        *,
        state: bool = False,
        saved: Path | None = None,
        render_mode: str | None = None,
        **options: Any,
    ) -> Self:
        """With a new store, or the one that is `saved`. `state` asks for the global state, if there is one."""
        if args.is_vmas:
            if args.name != "mappo":
                args.refuse("cannot step a simulator's batch of tensors", ["mappo"])
            env = simulator.make_simulator(args.env, count, parse_options(args.env_kwargs))
        else:
            env = args.make_env(**{"render_mode": render_mode} if render_mode else {})
            options |= store_options(args, env)
        if saved:
            store = _loaded(saved, capacity, shared=options.get("shared", False), device=options.get("device"))
        else:
            state = state and hasattr(env, "state_space")
            try:
                store = mr.Store.for_env(env, capacity, lanes=count, state=state, **options)
            except ValueError as error:
                raise SystemExit(str(error)) from None
        args.check_suits(env, store)
        if args.is_vmas:
            return cls(args, store, [simulator.SimulatorGame(env, store, render_mode)])
        others = [game_of(args.make_env(), store, lane) for lane in range(1, store.lanes)]
        return cls(args, store, [game_of(env, store, 0), *others])

    @classmethod
    def into(cls, args: RunArgs, store: mr.Store, lanes: Sequence[int]) -> Self:
        """For these lanes of a store that others write too."""
        return cls(args, store, [game_of(args.make_env(), store, lane) for lane in lanes])

    @classmethod
    def for_trial(cls, args: RunArgs, episodes: int = 1, **options: Any) -> Self:
        """For playing without learning: one copy, with a store just large enough to act on.

        VMAS gets a copy for each episode, and plays them all at once.
        """
        count = episodes if args.is_vmas else 1
        return cls.new(args, count, count * (args.lookback + 2), **options)

    @property
    def env(self) -> Any:
        """The first copy, beneath its recorder."""
        return self.games[0].env.env

    @property
    def sums_rewards(self) -> bool:
        """Whether the team's reward is the sum of the agents'. Otherwise it is their mean."""
        return self.games[0].sums_rewards

    def sampler_like(self, sampler: AnySampler) -> AnySampler:
        """A sampler like this one, whose `latest` is what the agents see in these copies."""
        return sampler if sampler.store is self.store else sampler.on(self.store)

    def until(self, steps: int, title: str) -> Iterator[float]:
        """Yield the part of these steps that the store has, until it has all. For work that a run does not keep."""
        with tqdm(desc=title, total=steps, unit="step", mininterval=1) as bar:
            while self.store.total_steps < steps:
                yield self.store.total_steps / steps
                bar.update(min(self.store.total_steps, steps) - bar.n)

    def reset(self, seeds: list[int] | None = None) -> None:
        """Without `seeds`, they come from torch's random numbers."""
        for game, seed in zip(self.games, seeds or torch.randint(1_000_000, (len(self.games),)).tolist(), strict=True):
            game.reset(seed)
            self._replace_finished(game)

    def set_extras(self, extras: Mapping[Any, Mapping[str, Any]]) -> None:
        """Give the next step's extras, `{agent: {name: values by lane}}`. A trial keeps none."""
        for game in self.games if self.store.extra_spaces else ():
            game.set_extras(extras)

    def _for_environment(self, actions: Actions) -> Actions:
        """Whole numbers and arrays, as environments expect them. VMAS takes tensors."""
        if self._args.is_vmas:
            return actions
        taken = {}
        for agent, own in actions.items():
            own = own.numpy(force=True) if torch.is_tensor(own) else np.asarray(own)
            space: Any = self._action_spaces[agent]
            if isinstance(space, spaces.Discrete):
                taken[agent] = (own + space.start).tolist()
            else:
                taken[agent] = own.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)
        return taken

    def step(self, actions: Actions) -> None:
        """Step each copy, and reset those that end."""
        actions = self._for_environment(actions)
        for game in self.games:
            game.step(actions)
            if not game.asked:
                self.curve += [[self.store.total_steps, self._args.score(outcome)] for outcome in game.outcomes()]
                self._replace_finished(game)

    def _replace_finished(self, game: Game) -> None:
        """An episode may be over before anybody has moved, as a hand of cards can be."""
        for _ in range(_MOST_RESETS):
            if game.asked:
                return
            game.reset()
        raise SystemExit(f"No agent of {self._args.env} is asked to act after a reset. It must fill env.agents.")

    def episode(self, player: Player, explore: float, seed: int | None) -> Iterator[Game]:
        """Play one episode of the only game. It is yielded after the reset, and after each step."""
        (game,) = self.games
        game.reset(seed)
        yield game
        while game.asked:
            game.step(self._for_environment(player(explore)))
            yield game

    def play(self, player: Player, explore: float, seed: int | None) -> list[Outcome]:
        """Play one episode in each lane of the only game, for at most `eval_steps`."""
        for step, game in enumerate(self.episode(player, explore, seed)):
            if step == self._args.eval_steps and game.asked:
                return [replace(outcome, is_cut_off=True) for outcome in game.outcomes()]
        return game.outcomes()
