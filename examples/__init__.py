"""Agents that learn from a store, a file for each algorithm. `marl-replay train NAME` runs one."""

NAMES = {
    "her": "DQN with hindsight, for environments with goals",
    "idqn": "independent DQN, for any environment with discrete actions",
    "self_play": "one DQN for all seats of a turn-based game between opponents",
    "mappo": "multi-agent PPO",
    "qmix": "QMIX or VDN, for a team with one reward",
    "recurrent_idqn": "independent DQN with a memory",
    "offline": "conservative Q-learning from a recording, and then online",
    "apex_idqn": "independent DQN with collectors on Ray",
    "maddpg": "MADDPG, for continuous actions",
    "delayed_sac": "SAC for one agent that sees the world late",
}
"""The examples that train on any environment that suits them. Of several that do, the first is recommended."""

# What a run's folder holds. The names stand here, so that the command line can know them without importing torch.
SETTINGS = "settings.json"
WEIGHTS = "weights.pt"
CHECKPOINT = "learners.pt"
STORE = "store"
RESULT = "result.json"
