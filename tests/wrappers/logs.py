"""Random legal play that keeps its own log of what the environment returned, apart from any recorder."""

from collections.abc import Mapping

import numpy as np


def legal_action(space, observation, info):
    own = isinstance(observation, Mapping) and "action_mask" in observation
    mask = (observation if own else info).get("action_mask")
    return space.sample() if mask is None else space.sample(np.asarray(mask, np.int8))


def seed_spaces(env, log):
    for number, agent in enumerate(log.agents):
        env.action_space(agent).seed(number)


def state_of(env, log, all_terminated=False):
    if log.state_space is None:
        return None
    try:
        return np.array(env.state())
    except (AttributeError, ValueError):
        assert all_terminated
        return np.zeros(log.state_space.shape)


def play_parallel(env, log, steps, lane=0):
    seed_spaces(env, log)

    def own(values):
        return {agent: value for agent, value in values.items() if agent in log.agents}

    for step in range(steps):
        if step == 0 or not env.agents:
            seen, infos = env.reset(seed=step)
            log.begin(own(seen), infos, state=state_of(env, log), lane=lane)
        actions = {agent: legal_action(env.action_space(agent), seen[agent], infos[agent]) for agent in env.agents}
        seen, rewards, ends, cuts, infos = env.step(actions)
        state = state_of(env, log, not env.agents and all(ends.values()))
        log.add(own(actions), own(seen), rewards, ends, cuts, infos, state=state, lane=lane)


def play_aec(env, log, turns):
    """The usual loop. A step is logged when the agent's next turn shows how it went."""
    seed_spaces(env, log)
    while turns > 0:
        env.reset(seed=turns)
        log.end()
        moves = {}
        for agent in env.agent_iter():
            seen, reward, ends, cuts, info = env.last()
            state = state_of(env, log, all(env.terminations.values()))
            if agent in moves:
                log.add(
                    {agent: moves.pop(agent)},
                    {agent: seen},
                    {agent: reward},
                    {agent: ends},
                    {agent: cuts},
                    {agent: info},
                    state=state,
                )
            elif agent in log.agents and not (ends or cuts):
                arguments = ({}, {agent: seen}, {}, {}, {}) if log.open else ({agent: seen},)
                (log.add if log.open else log.begin)(*arguments, {agent: info}, state=state)
            turns -= 1
            if turns <= 0 and not (any(env.terminations.values()) or any(env.truncations.values())):
                return
            action = None if ends or cuts else legal_action(env.action_space(agent), seen, info)
            env.step(action)
            if action is not None and agent in log.agents:
                moves[agent] = action


def play_single(env, log, steps):
    env.action_space.seed(0)
    over = True
    for step in range(steps):
        if over:
            seen, info = env.reset(seed=step)
            log.begin({"agent_0": seen}, {"agent_0": info})
        action = legal_action(env.action_space, seen, info)
        seen, _, ends, cuts, info = result = env.step(action)
        log.add(*({"agent_0": part} for part in (action, *result)))
        over = ends or cuts
