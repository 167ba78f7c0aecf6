"""Independent double DQN on any PettingZoo parallel environment with discrete actions.

python examples/idqn.py --env mpe/simple_spread-v4
"""

import contextlib
import copy
import json
import multiprocessing
import pkgutil
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import mpe2  # noqa: F401  Registers the mpe/... ids.
import numpy as np
import pettingzoo
import supersuit
import torch
import tyro
from gymnasium import spaces
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm import tqdm

import marl_replay as mr

sys.path.append(str(Path(__file__).parents[1]))  # For the small environments in envs/.


@dataclass
class Args:
    env: str = "mpe/simple_spread-v4"
    """A `pettingzoo.make` id, or `module:callable`."""
    env_kwargs: str = "{}"
    """Arguments of the environment, as JSON."""
    steps: int = 40_000
    """Environment steps, over all copies."""
    copies: int = 8
    """Copies of the environment, each recorded into its own lane."""
    workers: int = 0
    """Step the copies in so many other processes, which share the store. Each gets at least one copy.
    Such a run cannot be repeated exactly."""
    seed: int = 0
    share: bool = False
    """Agents with equal spaces share one network."""
    identify: bool = False
    """Tell a shared network which agent it acts for, so that the agents can take different roles."""
    cnn: bool = False
    """Observations are images: show them grey at 84x84 to a small convolutional network."""
    huber: bool = False
    """The Huber loss instead of the squared error, for returns with heavy tails."""
    norm: bool = False
    """Normalise the hidden layers, which keeps their units alive in long runs."""
    history: int = 1
    n_step: int = 3
    prioritized: bool = False
    gamma: float = 0.9
    capacity: int = 200_000
    batch_size: int = 256
    steps_per_update: int = 8
    hidden: int = 64
    learning_rate: float = 2e-3
    """It falls linearly to zero."""
    tau: float = 0.02
    """How far the target network moves per update."""
    explore: float = 0.3
    """The part of the run over which epsilon falls from 1 to its final value."""
    final_epsilon: float = 0.05
    warmup: int = 1_000
    eval_episodes: int = 200
    idle_action: int = 0
    """The action of the do-nothing baseline."""
    device: str = "cpu"
    out: Path | None = None
    """The run's folder; by default under runs/."""
    resume: bool = False
    """Go on from the checkpoint in the run's folder, which is written on Ctrl-C and at the end.
    The run's flags are restored, but for those that are given again."""


FIXED = (
    "env",
    "env_kwargs",
    "copies",
    "share",
    "identify",
    "cnn",
    "norm",
    "history",
    "prioritized",
    "capacity",
    "hidden",
)
"""The flags that a resumed run cannot change."""

LEAD = 128
"""Workers may be so many steps ahead of the learner's last look. This keeps the replay ratio."""


def folder_of(args: Args) -> Path:
    name = f"idqn-{args.env.replace('/', '-').replace(':', '-')}-{args.seed}"
    return args.out.expanduser() if args.out else Path("runs") / name


def read_args() -> Args:
    args = tyro.cli(Args)
    if not args.resume:
        return args
    out = folder_of(args)
    if not (out / "learners.pt").exists():
        runs = [file.parent for file in sorted(Path("runs").glob("idqn-*/learners.pt"))]
        if len(runs) != 1 or out != folder_of(Args()):
            choices = " or ".join(f"--out {run}" for run in runs or ["FOLDER"])
            raise SystemExit(f"{out} has no run to resume. Name its folder: {choices}.")
        out = runs[0]
    before = Args(**torch.load(out / "learners.pt", weights_only=True).get("args", vars(args) | {"out": None}))
    args = tyro.cli(Args, default=replace(before, out=out))
    if changed := [name for name in FIXED if getattr(args, name) != getattr(before, name)]:
        raise SystemExit(f"The run in {out} has {changed[0]}={getattr(before, changed[0])!r}, which cannot change.")
    return args


def make_env(args: Args) -> pettingzoo.ParallelEnv:
    kwargs = json.loads(args.env_kwargs)
    env = (
        pkgutil.resolve_name(args.env)(**kwargs) if ":" in args.env else pettingzoo.make("parallel", args.env, **kwargs)
    )
    return supersuit.resize_v1(supersuit.color_reduction_v0(env, mode="full"), 84, 84) if args.cnn else env


def make_network(args: Args, seen: spaces.Space, agents: int, actions: int) -> nn.Module:
    body, size = [], args.history * spaces.flatdim(seen) + agents * args.identify
    if args.cnn:
        body = [nn.Conv2d(args.history, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
        size = 32 * 9 * 9
    hidden = []
    for inputs in (size, args.hidden):
        hidden += [nn.Linear(inputs, args.hidden), nn.LayerNorm(args.hidden) if args.norm else nn.Identity(), nn.ReLU()]
    return nn.Sequential(*body, nn.Flatten(), *hidden, nn.Linear(args.hidden, actions)).to(args.device)


class Learner:
    """One Q-network, for one agent or for several that share it."""

    def __init__(self, args: Args, store: mr.Store, agents: list, seed: int) -> None:
        seen, self.choices = store.observation_spaces[agents[0]], store.action_spaces[agents[0]]
        if not isinstance(self.choices, spaces.Discrete):
            raise SystemExit(f"DQN needs discrete actions, but {agents[0]!r} has {self.choices}. Try --env-kwargs.")
        self.args, self.agents = args, agents
        self.sampler = mr.AgentSampler(
            store,
            agents,
            history=args.history,
            n_step=args.n_step,
            gamma=args.gamma,
            priority=mr.Priority() if args.prioritized else None,
            seed=seed,
            device=args.device,
        )
        self.q = make_network(args, seen, len(agents), int(self.choices.n))
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    def inputs(self, batch: mr.Batch, field: str) -> torch.Tensor:
        if self.args.cnn:
            return getattr(batch, field) / 255
        seen = batch.vector(field)
        if not self.args.identify:
            return seen
        names = torch.eye(len(self.agents), device=seen.device)
        own = names[:, None].expand(-1, batch.size, -1) if batch.agent_index is None else names[batch.agent_index]
        return torch.cat([seen, own], -1)

    @torch.no_grad()
    def act(self, sampler: mr.AgentSampler, epsilon: float) -> dict:
        """For each agent, an action per lane of the sampler's store."""
        now = sampler.latest(lane=None)
        inputs = self.inputs(now, "obs")
        values = self.q(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        values = torch.where(torch.rand_like(values[..., :1]) < epsilon, torch.rand_like(values), values)
        actions = legal(values, now.action_mask).argmax(-1) + int(self.choices.start)
        return dict(zip(self.agents, actions.tolist(), strict=True))

    def update(self, progress: float) -> None:
        args = self.args
        if args.prioritized:
            self.sampler.beta = 0.4 + 0.6 * progress
        batch = self.sampler.sample(args.batch_size)
        with torch.no_grad():
            after = self.inputs(batch, "next_obs")
            best = legal(self.q(after), batch.next_action_mask).argmax(-1, keepdim=True)
            target = batch.reward + batch.discount * self.target(after).gather(-1, best)[:, 0]
        taken = (batch.action.long() - int(self.choices.start))[:, None]
        errors = self.q(self.inputs(batch, "obs")).gather(-1, taken)[:, 0] - target
        losses = nn.functional.huber_loss(errors, 0 * target, reduction="none") if args.huber else errors.square()
        loss = (losses * (batch.weight if args.prioritized else 1)).mean()
        self.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if args.prioritized:
            self.sampler.update_priorities(batch.index, errors)
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.q.parameters(), strict=True):
                slow.lerp_(fast, args.tau)

    def parts(self) -> list:
        return [self.q, self.target, self.optimizer, self.sampler]


def legal(values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    return values if mask is None else values.masked_fill(~mask, -torch.inf)


def choose(learners: list[Learner], samplers: list[mr.AgentSampler], epsilon: float) -> dict:
    pairs = zip(learners, samplers, strict=True)
    return {agent: lanes for learner, sampler in pairs for agent, lanes in learner.act(sampler, epsilon).items()}


def make_learners(args: Args, store: mr.Store) -> list[Learner]:
    teams: dict = {}
    for agent in store.agents:
        alike = repr((store.observation_spaces[agent], store.action_spaces[agent]))
        teams.setdefault(alike if args.share else agent, []).append(agent)
    return [Learner(args, store, team, 1000 * args.seed + i) for i, team in enumerate(teams.values())]


def collect(args: Args, store: mr.Store, learners: list[Learner], lanes: range) -> Iterator[list]:
    """Each turn steps the copies in these lanes once, and gives `[step, return]` for each episode that has ended."""
    envs = {lane: mr.record(make_env(args), store=store, lane=lane) for lane in lanes}
    for env in envs.values():
        env.reset(seed=int(torch.randint(1_000_000, ())))
    returns = dict.fromkeys(lanes, 0.0)
    while True:
        step = store.total_steps
        epsilon = max(1 - (1 - args.final_epsilon) * step / max(args.explore * args.steps, 1), args.final_epsilon)
        actions = choose(learners, [learner.sampler for learner in learners], epsilon)
        finished = []
        for lane, env in envs.items():
            rewards = env.step({agent: actions[agent][lane] for agent in env.agents})[1]
            returns[lane] += float(sum(rewards.values())) / len(store.agents)
            if not env.agents:
                finished.append([step, returns[lane]])
                returns[lane] = 0.0
                env.reset()
        yield finished


def collect_in_workers(args: Args, store: mr.Store, learners: list[Learner]) -> Iterator[list]:
    """Turns like those of `collect`, which other processes play with the learners' newest weights."""
    spawn = multiprocessing.get_context("spawn")
    networks = nn.ModuleList(learner.q for learner in learners)
    weights = parameters_to_vector(networks.parameters()).detach().cpu().share_memory_()
    limit = spawn.RawValue("q", 0)
    finished = spawn.SimpleQueue()
    shares = [range(first, store.lanes, args.workers) for first in range(args.workers)]
    workers = [spawn.Process(target=work, args=(args, store, lanes, weights, limit, finished)) for lanes in shares]
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # They inherit this: Ctrl-C is the learner's to act on.
    for worker in workers:
        worker.daemon = True
        worker.start()
    signal.signal(signal.SIGINT, handler)
    try:
        while True:
            weights.copy_(parameters_to_vector(networks.parameters()).detach())
            before = store.total_steps
            limit.value = min(before + LEAD, args.steps)
            episodes = []
            while store.total_steps == before < args.steps or not finished.empty():
                if not all(worker.is_alive() for worker in workers):
                    raise SystemExit("A worker has failed. Its error is above.")
                episodes += [] if finished.empty() else finished.get()
                time.sleep(0.0002)
            yield episodes
    finally:
        for worker in workers:  # Even in the middle of an add, that does the store no harm.
            worker.kill()
            worker.join()


def work(args: Args, store: mr.Store, lanes: range, weights: torch.Tensor, limit, finished) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(int(np.random.SeedSequence([args.seed, lanes.start, store.total_steps]).generate_state(1)[0]))
    learners = make_learners(replace(args, device="cpu", prioritized=False), store)
    networks = nn.ModuleList(learner.q for learner in learners)
    turns = collect(args, store, learners, lanes)
    while multiprocessing.parent_process().is_alive():
        if store.total_steps >= limit.value:
            time.sleep(0.001)
            continue
        vector_to_parameters(weights.clone(), networks.parameters())
        if episodes := next(turns):
            finished.put(episodes)


def evaluate(args: Args, learners: list[Learner], policy: str) -> np.ndarray:
    """Each episode's return, averaged over the agents. Every policy meets the same seeds."""
    env = mr.record(make_env(args), capacity=args.history + 1)
    samplers = [learner.sampler.on(env.store) for learner in learners]
    returns = np.zeros(args.eval_episodes)
    for episode in tqdm(range(args.eval_episodes), desc=f"evaluating {policy}", leave=False):
        env.reset(seed=1_000_000 * (args.seed + 1) + episode)
        while env.agents:
            if policy == "idle":
                actions = dict.fromkeys(env.agents, (args.idle_action,))
            else:
                actions = choose(learners, samplers, epsilon=float(policy == "random"))
            rewards = env.step({agent: actions[agent][0] for agent in env.agents})[1]
            returns[episode] += sum(rewards.values()) / len(env.possible_agents)
    return returns


def report(out: Path, title: str, curve: list, results: dict[str, np.ndarray]) -> None:
    np.savetxt(out / "curve.csv", np.reshape(curve, (-1, 2)), "%.7g", ",", header="step,return", comments="")
    summary = {name: [values.mean(), values.std(ddof=1) / len(values) ** 0.5] for name, values in results.items()}
    (out / "result.json").write_text(json.dumps(summary))
    axes = Figure(layout="tight").subplots(subplot_kw={"title": title, "xlabel": "steps", "ylabel": "return"})
    chunks = np.array_split(np.reshape(curve, (-1, 2)), min(len(curve), 50)) if curve else []
    axes.plot(*np.reshape([chunk.mean(0) for chunk in chunks], (-1, 2)).T, label="training")
    for colour, (name, (mean, error)) in enumerate(summary.items(), 1):
        axes.axhline(mean, color=f"C{colour}", linestyle="--", label=name)
        print(f"{name:>7}: {mean:.2f} ± {error:.2f}")
    axes.legend()
    axes.figure.savefig(out / "curve.png")


def main(args: Args) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Idle units leave tiny numbers in Adam, which the processor is slow with.
    torch.manual_seed(args.seed)
    if args.identify and args.cnn:
        raise SystemExit("--identify adds numbers to a vector, so it does not work with --cnn.")
    if args.workers < 0 or (args.resume and args.workers > args.copies):
        raise SystemExit(f"This run has {args.copies} copies of the environment, so give --workers 0 to {args.copies}.")
    args = replace(args, copies=max(args.copies, args.workers))
    out = folder_of(args)
    out.mkdir(parents=True, exist_ok=True)

    saved = torch.load(out / "learners.pt", weights_only=True) if args.resume else None
    if saved:
        store = mr.Store.load(out / "store", shared=args.workers > 0)
    else:
        store = mr.Store.for_env(make_env(args), args.capacity, lanes=args.copies, shared=args.workers > 0)
    learners = make_learners(args, store)
    parts = [part for learner in learners for part in learner.parts()]
    curve, updates = [], 0
    if saved:
        for part, state in zip(parts, saved["parts"], strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(saved["random"])
        curve, updates = saved["curve"], store.total_steps // args.steps_per_update

    interrupted = []  # Ctrl-C is noted here, and acted on between two steps.
    previous_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.append(True))
    if args.workers:
        turns = collect_in_workers(args, store, learners)
    else:
        turns = collect(args, store, learners, range(store.lanes))
    started = time.perf_counter()
    with (
        contextlib.closing(turns),
        tqdm(total=args.steps, initial=store.total_steps, unit="step", mininterval=1) as bar,
    ):
        while (step := store.total_steps) < args.steps and not interrupted:
            if finished := next(turns):
                curve += finished
                bar.set_postfix_str(f"return {np.mean([r for _, r in curve[-100:]]):.2f}", refresh=False)
            while updates < step // args.steps_per_update:
                updates += 1
                for learner in learners:
                    if step >= args.warmup and len(learner.sampler):
                        learner.update(step / args.steps)
            bar.update(store.total_steps - bar.n)

    # The store goes first: learners may lag behind their store, but never be ahead of it.
    store.save(out / "store")
    states = [part.state_dict() for part in parts]
    flags = vars(args) | {"out": None}
    torch.save({"parts": states, "random": torch.get_rng_state(), "curve": curve, "args": flags}, out / "learners.new")
    (out / "learners.new").replace(out / "learners.pt")
    signal.signal(signal.SIGINT, previous_handler)
    if interrupted:
        print(f"Saved {out} at step {store.total_steps}. Go on with --resume --out {out}")
        raise SystemExit(130)
    print(f"Trained for {time.perf_counter() - started:.0f} s. Results go to {out}.")
    report(out, args.env, curve, {name: evaluate(args, learners, name) for name in ("greedy", "random", "idle")})


if __name__ == "__main__":
    main(read_args())
