"""Agents that learn from a store, a file for each algorithm. `marl-replay train NAME` runs one."""
