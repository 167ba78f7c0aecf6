"""The store and a per-agent sampler in your own loop, with a selector of your own, and without the recording wrapper.

marl-replay train custom_sampler
"""

import numpy as np
import torch
from mpe2 import simple_spread_v4
from torch import nn

from marl_replay import AgentSampler, Selector, Steps, Store


class PartlyFresh(Selector):
    """A quarter of each batch is from the newest steps, and the rest from all."""

    def __init__(self, newest: int) -> None:
        self.newest = newest

    def select(self, steps: Steps, n: int, rng: np.random.Generator) -> np.ndarray:
        recent = steps.newest(self.newest)
        fresh = recent[rng.integers(len(recent), size=n // 4)]
        others = steps[rng.integers(len(steps), size=n - len(fresh))]
        return np.concatenate([fresh, others])


torch.set_num_threads(1)
env = simple_spread_v4.parallel_env()
store = Store.for_env(env, capacity=10_000)
sampler = AgentSampler(
    store, "agent_0", history=4, n_step=3, gamma=0.9, selector=PartlyFresh(100), seed=0, device="cpu"
)

# What the random policy is worth to agent_0, from its last four observations.
value = nn.Sequential(nn.Flatten(), nn.Linear(4 * 18, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
optimizer = torch.optim.Adam(value.parameters(), 1e-3)

for episode in range(40):
    store.begin(*env.reset(seed=episode))
    while env.agents:
        actions = {agent: env.action_space(agent).sample() for agent in env.agents}
        store.add(actions, *env.step(actions))

    batch = sampler.sample(256)
    target = batch.reward + batch.discount * value(batch.next_obs).detach()
    loss = nn.functional.mse_loss(value(batch.obs), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(store)
print(f"{len(sampler)} steps to draw from; last loss {loss.item():.2f}")
