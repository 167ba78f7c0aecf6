"""docs/semantics.md in plain Python: slow, and meant to be obviously right. It shares no code with the package.

`Log` takes the calls that a store takes and keeps every life whole. `Reader` says what a sampler must return.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium import spaces


@dataclass(eq=False)
class Life:
    agent: object
    lane: int
    episode: int
    row: int  # How many rows the agent's lane had been given before o[0].
    o: list = field(default_factory=list)
    masks: list = field(default_factory=list)
    states: list = field(default_factory=list)
    a: list = field(default_factory=list)
    r: list = field(default_factory=list)
    extras: list = field(default_factory=list)
    end: str | None = None

    @property
    def T(self):
        return len(self.a)


def tree(function, value, *others):
    if isinstance(value, dict):
        return {key: tree(function, value[key], *(other[key] for other in others)) for key in value}
    if isinstance(value, tuple):
        return tuple(tree(function, *parts) for parts in zip(value, *others, strict=True))
    return function(value, *others)


def cast(space, value):
    """`value` in the dtypes of `space`; zeros for None."""
    if isinstance(space, spaces.Dict):
        return {key: cast(part, None if value is None else value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(cast(part, None if value is None else value[i]) for i, part in enumerate(space))
    return np.zeros(space.shape, space.dtype) if value is None else np.array(value, space.dtype).reshape(space.shape)


def stack(space, values):
    if not values:
        return tree(lambda zero: np.zeros((0, *zero.shape), zero.dtype), cast(space, None))
    return tree(lambda *parts: np.stack(parts), *(cast(space, value) for value in values))


def flat(space, value):
    if value is None:
        return np.zeros(spaces.flatdim(space), np.float32)
    return spaces.flatten(space, tree(lambda array: array[()], cast(space, value))).astype(np.float32)


class Log:
    def __init__(self, store):
        """Takes only the store's settings."""
        self.agents, self.lanes, self.block = store.agents, store.lanes, store.capacity // store.lanes
        self.seen, self.done, self.turn_based = (store.observation_spaces, store.action_spaces, store.turn_based)
        self.state_space, self.extra_spaces = store.state_space, store.extra_spaces
        self.lives = []
        self.open = {}  # (lane, agent) -> its life
        self.written, self.floor = defaultdict(int), defaultdict(int)  # (lane, agent) -> rows
        self.lost = defaultdict(int)  # (lane, agent) -> the rows that were gone when the capacity last changed
        self.episode = defaultdict(int)
        self.has_masks = None

    def _see(self, life, observation, infos, state):
        life.o.append(cast(self.seen[life.agent], observation))
        own = isinstance(observation, dict) and "action_mask" in observation
        mask = (observation if own else (infos or {}).get(life.agent, {})).get("action_mask")
        life.masks.append(copy.deepcopy(mask))
        life.states.append(None if state is None else cast(self.state_space, state))

    def _start(self, agent, lane, observation, infos, state):
        life = self.open[lane, agent] = Life(agent, lane, self.episode[lane], self.written[lane, agent])
        self.lives.append(life)
        self._see(life, observation, infos, state)

    def _advance(self, lane, agents):
        for agent in agents if self.turn_based else self.agents:
            self.written[lane, agent] += 1

    def end(self, lane=0):
        for key in [key for key in self.open if key[0] == lane]:
            self.open.pop(key).end = "truncated"

    def begin(self, observations, infos=None, *, state=None, lane=0):
        if self.has_masks is None:
            in_spaces = any(isinstance(s, spaces.Dict) and "action_mask" in s.spaces for s in self.seen.values())
            self.has_masks = in_spaces or any("action_mask" in (infos or {}).get(a, {}) for a in self.agents)
        self.end(lane)
        self.episode[lane] += 1
        for agent, observation in observations.items():
            self._start(agent, lane, observation, infos, state)
        self._advance(lane, observations)

    def add(self, actions, observations, rewards, ends, cuts, infos=None, *, state=None, extras=None, lane=0):
        given = []
        for agent, observation in observations.items():
            flag = "terminated" if ends.get(agent) else "truncated" if cuts.get(agent) else None
            if life := self.open.get((lane, agent)):
                life.a.append(cast(self.done[agent], actions[agent]))
                life.r.append(float(np.float32(np.ravel(rewards[agent])[0])))
                known = {**(infos or {}).get(agent, {}), **(extras or {}).get(agent, {})}
                life.extras.append({name: cast(space, known[name]) for name, space in self.extra_spaces.items()})
                self._see(life, observation, infos, state)
                if flag:
                    self.open.pop((lane, agent)).end = flag
            elif flag:
                continue
            else:
                self._start(agent, lane, observation, infos, state)
            given.append(agent)
        self._advance(lane, given)

    def clear(self):
        for key, rows in self.written.items():
            self.floor[key] = max(rows - 1, 0)

    def resize(self, capacity):
        for key, rows in self.written.items():
            self.lost[key] = max(self.lost[key], rows - self.block)
        self.block = capacity // self.lanes

    def episodes(self):
        """The lives with a step of each episode that has ended and is wholly held: by lane, then oldest first."""
        found = defaultdict(list)
        for life in sorted(self.lives, key=lambda x: (x.lane, x.episode, self.agents.index(x.agent), x.row)):
            found[life.lane, life.episode] += [life] * bool(life.T)
        going = {(life.lane, life.episode) for life in self.open.values()}
        return [own for key, own in found.items() if own and key not in going and all(self.holds(x, 0) for x in own)]

    def extend(self, episodes):
        """Each episode is a list of lives, by agent and then in order."""
        free = [lane for lane in range(self.lanes) if not any(key[0] == lane for key in self.open)]
        for lives in episodes:
            lane = min(free, key=lambda lane: sum(self.written[lane, agent] for agent in self.agents))
            self.episode[lane] += 1
            shift = self.written[lane, self.agents[0]] - min(life.row for life in lives)
            for life in lives:
                row = self.written[lane, life.agent] if self.turn_based else life.row + shift
                self.lives.append(replace(copy.deepcopy(life), lane=lane, episode=self.episode[lane], row=row))
                for agent in [life.agent] if self.turn_based else self.agents:
                    self.written[lane, agent] = max(self.written[lane, agent], row + life.T + 1)

    def rewrite(self, agent, lane, row, reward, extras):
        """Give a step new values, unless it is gone."""
        for life in self.lives:
            t = row - life.row
            if (life.agent, life.lane) == (agent, lane) and 0 <= t < life.T and self.holds(life, t):
                life.r[t] = life.r[t] if reward is None else float(np.float32(reward))
                life.extras[t] |= {name: cast(self.extra_spaces[name], value) for name, value in extras.items()}

    def oldest(self, life):
        """The oldest row of the life's track that has not been overwritten."""
        key = life.lane, life.agent
        return max(self.written[key] - self.block, self.lost[key])

    def holds(self, life, t):
        return life.row + t >= max(self.oldest(life), self.floor[life.lane, life.agent])

    def __len__(self):
        steps = [(life, t) for life in self.lives for t in range(life.T) if self.holds(life, t)]
        return len(steps) if self.turn_based else len({(life.lane, life.row + t) for life, t in steps})


class Reader:
    """A step is `(team, lane, row)`. The team is one agent, or all of a joint sampler's."""

    def __init__(self, log, agents, joint, **options):
        self.log, self.agents, self.joint = log, agents, joint
        self.history, self.repeat = options.get("history"), options.get("padding") == "repeat"
        self.n_step, self.gamma = options.get("n_step", 1), options.get("gamma", 0.99)
        self.delays, self.prev_action = options.get("delay"), options.get("prev_action")
        self.hindsight = options.get("hindsight")
        self.stride = options.get("stride", 1)
        self.return_to_go = options.get("return_to_go")
        self.teams = [tuple(agents)] if joint else [(agent,) for agent in agents]
        self._rows = {(life.agent, life.lane, life.row + t): (life, t) for life in log.lives for t in range(life.T + 1)}

    def delay(self, agent):
        return (self.delays[agent] if isinstance(self.delays, dict) else self.delays) or 0

    def acting(self, team, lane, row):
        """agent -> (life, t) for those who act on this row."""
        found = {agent: self._rows.get((agent, lane, row)) for agent in team}
        return {agent: place for agent, place in found.items() if place and place[1] < place[0].T}

    def joining(self, agent, lane, row):
        life, t = self._rows.get((agent, lane, row), (None, None))
        return life if t == 0 else None

    # Which steps

    def drawable(self, team, lane, row):
        acting = self.acting(team, lane, row)
        for agent, (life, t) in acting.items():
            earliest = min(t - self.delay(agent) - (self.history or 1) + 1, t - bool(self.prev_action))
            if not self.log.holds(life, t) or life.row + max(earliest, 0) < self.log.oldest(life):
                return False
        return bool(acting)

    def steps(self):
        """Every drawable step: by agent, then lane, oldest first."""
        return [step for step in self.recorded_steps() if self.drawable(*step)]

    def on_stride(self, team, lane, row):
        return any(t % self.stride == 0 for _, t in self.acting(team, lane, row).values())

    def recorded_steps(self):
        """Every step that was ever added, in the order of `steps`."""
        rows = [(team, lane) for team in self.teams for lane in range(self.log.lanes)]
        steps = [(team, lane, row) for team, lane in rows for row in range(self.log.written[lane, team[0]])]
        return [step for step in steps if self.acting(*step)]

    def unread(self, read):
        """The steps that a rollout owes: all but those that were `read` or cleared."""
        floor = self.log.floor
        return [
            (team, lane, row)
            for team, lane, row in self.recorded_steps()
            if (team, lane, row) not in read and row >= floor[lane, team[0]]
        ]

    def episode_rows(self, team, lane, row):
        """The rows of all steps of this step's life or, for a joint sampler, its team's episode."""
        life = next(iter(self.acting(team, lane, row).values()))[0]
        together = [x for x in self.log.lives if x.agent in team and (x.lane, x.episode) == (lane, life.episode)]
        return sorted({x.row + t for x in (together if self.joint else [life]) for t in range(x.T)})

    def episodes(self):
        """The first steps of the episodes that have ended and are wholly held."""
        firsts = []
        for team, lane, row in self.steps():
            life = next(iter(self.acting(team, lane, row).values()))[0]
            going = self.log.episode[lane] == life.episode and any(key[0] == lane for key in self.log.open)
            if self.episode_rows(team, lane, row)[0] == row and (not going if self.joint else life.end):
                firsts.append((team, lane, row))
        return firsts

    def goal_rows(self, team, lane, row):
        """The rows that hindsight may take a goal from."""
        places = self.acting(team, lane, row).values()
        life, t = max(places, key=lambda place: (place[0].row + place[0].T, -place[0].row))
        held = [j for j in range(1, life.T + 1) if self.log.holds(life, j)]
        choices = {"future": range(t + 1, life.T + 1), "final": [life.T], "episode": held}
        return [life.row + j for j in choices[self.hindsight.strategy]]

    # What they hold

    def goal(self, life, row):
        if row is None:
            return None
        first = min((j for j in range(1, life.T + 1) if self.log.holds(life, j)), default=0)
        return life.o[min(max(row - life.row, first), life.T)]["achieved_goal"]

    def ask(self, function, life, t, goal):
        return function(*(tree(lambda x: x[None], v) for v in (life.o[t + 1]["achieved_goal"], goal, life.extras[t])))[
            0
        ]

    def succeeds(self, life, t, goal_row, since):
        test = self.hindsight and self.hindsight.terminated_fn
        counts = test and goal_row is not None and life.row + t >= since
        return bool(counts and self.ask(test, life, t, self.goal(life, goal_row)))

    def frames(self, life, t, goal):
        if life is None:
            return [None] * (self.history or 1)
        times = range(t - (self.history or 1) + 1, t + 1)
        frames = [life.o[i] if i >= 0 else life.o[0] if self.repeat else None for i in times]
        return frames if goal is None else [frame and {**frame, "desired_goal": goal} for frame in frames]

    def sight(self, agent, life, t, goal_row=None):
        """The fields that have a `next_` twin. Without a life, the agent is absent."""
        log, d = self.log, self.delay(agent)
        seen, done, goal = log.seen[agent], log.done[agent], life and self.goal(life, goal_row)

        def shown(frames):
            return stack(seen, frames) if self.history else cast(seen, frames[0])

        def action(i):
            return life.a[i] if life and i >= 0 else None

        fields = {"obs": shown(self.frames(life, t, goal))}
        own = isinstance(seen, spaces.Dict) and "action_mask" in seen.spaces
        if own or (log.has_masks and isinstance(done, spaces.Discrete)):
            mask = life.masks[t] if life else None
            legal = mask is not None and np.any(mask)
            fields["action_mask"] = np.array(mask) != 0 if legal else np.ones(done.n, bool)
        if log.state_space is not None and not self.joint:
            fields["state"] = cast(log.state_space, life and life.states[t])
        if self.prev_action:
            fields["prev_action"] = flat(done, action(t - 1))
        if self.delays is not None:
            late, recent = self.frames(life, max(t - d, 0), goal), [action(i) for i in range(t - d, t)]
            fields["delayed_obs"], fields["recent_actions"] = shown(late), stack(done, recent)
            fields["augmented_obs"] = np.concatenate([flat(seen, x) for x in late] + [flat(done, x) for x in recent])
        return fields

    def window(self, team, lane, row, goal_row, since):
        acting = self.acting(team, lane, row)
        for m in range(1, self.n_step + 1):
            ends = any(t + m == life.T for life, t in acting.values())
            joins = any(self.joining(agent, lane, row + m) for agent in team)
            if ends or joins or any(self.succeeds(life, t + m - 1, goal_row, since) for life, t in acting.values()):
                break
        return m

    def outcome(self, life, t, m, goal_row, since):
        rewards, end = life.r[t : t + m], life.end if t + m == life.T else None
        if goal_row is not None:
            goal, test = self.goal(life, goal_row), self.hindsight.terminated_fn
            rewards = [float(self.ask(self.hindsight.reward_fn, life, i, goal)) for i in range(t, t + m)]
            if self.succeeds(life, t + m - 1, goal_row, since):
                end = "terminated"
            elif test and end == "terminated" and self.ask(test, life, life.T - 1, life.o[-2]["desired_goal"]):
                end = "truncated"
        return sum(self.gamma**i * reward for i, reward in enumerate(rewards)), end

    def step(self, team, lane, row, goal_row=None, since=0):
        """`({agent: its fields}, the team's fields)`. A row of None is padding."""
        log, acting = self.log, {} if row is None else self.acting(team, lane, row)
        m = self.window(team, lane, row, goal_row, since) if acting else 0
        parts = {}
        for agent in team:
            life, t = acting.get(agent, (None, 0))
            later = (life, t + m) if life else (self.joining(agent, lane, row + m) if acting else None, 0)
            reward, end = self.outcome(life, t, m, goal_row, since) if life else (0, None)
            fields = parts[agent] = self.sight(agent, life, t, goal_row)
            fields.update({f"next_{name}": value for name, value in self.sight(agent, *later, goal_row).items()})
            fields["action"] = cast(log.done[agent], life.a[t] if life else None)
            fields["reward"] = np.float32(reward)
            fields["terminated"], fields["truncated"] = (np.bool_(end == "terminated"), np.bool_(end == "truncated"))
            fields["discount"] = np.float32(self.gamma**m if life and end != "terminated" else 0)
            fields["first"] = np.bool_(life is not None and t == 0)
            fields["t"] = np.int32(t)
            fields["window"] = np.int32(m if life else 0)
            if self.return_to_go:
                rewards = life.r[t:] if life else []
                fields["return_to_go"] = np.float32(sum(self.gamma**i * reward for i, reward in enumerate(rewards)))
            if log.extra_spaces:
                fields["extras"] = cast(spaces.Dict(log.extra_spaces), life.extras[t] if life else None)
            if self.joint:
                fields["alive"] = np.bool_(life is not None)
                fields["next_alive"] = np.bool_(later[0] is not None and end != "terminated")
        shared = {}
        if self.joint:
            shared["team_first"] = np.bool_(bool(acting) and self.episode_rows(team, lane, row)[0] == row)
            shared["team_discount"] = np.float32(self.gamma**m * any(p["next_alive"] for p in parts.values()))
        if self.joint and log.state_space is not None:
            life, t = next(iter(acting.values()), (None, 0))
            shared["state"] = cast(log.state_space, life and life.states[t])
            shared["next_state"] = cast(log.state_space, life and life.states[t + m])
        return parts, shared

    def sequence_rows(self, team, lane, start, burn_in, length, goal_row):
        """The row at each position of a sequence, or None."""
        rows, own, over = [], self.episode_rows(team, lane, start), False
        for row in range(start - burn_in, start + length):
            valid = row in own and self.drawable(team, lane, row) and not over
            rows.append(row if valid else None)
            if valid:
                over = any(self.succeeds(*place, goal_row, start) for place in self.acting(team, lane, row).values())
        return rows

    def goes_on(self, agent, team, lane, row, next_row):
        """Whether the next position goes on with the agent's life or, without an agent, with the team's episode."""
        if row is None or next_row is None:
            return False
        if agent is None:
            return next_row in self.episode_rows(team, lane, row)
        life, t = self.acting(team, lane, row).get(agent, (None, 0))
        return self.acting(team, lane, next_row).get(agent) == (life, t + 1)

    def latest(self, lane):
        lives = {agent: self.log.open.get((lane, agent)) for agent in self.agents}
        parts = {}
        for agent, life in lives.items():
            t = life.T if life else 0
            parts[agent] = {**self.sight(agent, life, t), "t": np.int32(t), "alive": np.bool_(life is not None)}
        shared = {}
        if self.joint and self.log.state_space is not None:
            life = next((life for life in lives.values() if life), None)
            shared["state"] = cast(self.log.state_space, life and life.states[-1])
        return parts, shared


# Returns. Each takes lists over one time axis, and gives one position's value.


def lambda_return(t, reward, discount, goes_on, next_value, lam, horizon):
    if discount[t] == 0:
        return reward[t]
    future = next_value[t]
    if goes_on[t] and horizon > 1:
        future += lam[t] * (lambda_return(t + 1, reward, discount, goes_on, next_value, lam, horizon - 1) - future)
    return reward[t] + discount[t] * future


def advantage(t, reward, discount, goes_on, next_value, lam, value):
    if discount[t] == 0:
        return reward[t] - value[t]
    later = lam[t] * advantage(t + 1, reward, discount, goes_on, next_value, lam, value) if goes_on[t] else 0
    return reward[t] + discount[t] * next_value[t] - value[t] + discount[t] * later
