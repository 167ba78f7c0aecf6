"""The package's own exceptions."""


class NotEnoughData(ValueError):
    """A sampler has nothing to draw yet. It is a `ValueError`.

    Examples:
        >>> mr.AgentSampler(store, "a").sample_episodes(1)  # No life has ended.
        Traceback (most recent call last):
        marl_replay.errors.NotEnoughData: ...
    """


class CheckpointError(ValueError):
    """A saved store is damaged, incomplete or of a newer format. It is a `ValueError`.

    Examples:
        >>> from pathlib import Path
        >>> store.save("damaged")
        >>> _ = Path("damaged/manifest.json").write_text("{")
        >>> mr.Store.load("damaged")
        Traceback (most recent call last):
        marl_replay.errors.CheckpointError: ...
    """


class NoSuchView(AttributeError, ValueError):
    """This store cannot show the field as one `[agents, capacity, ...]` array."""
