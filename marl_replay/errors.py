"""The package's own exceptions."""


class NotEnoughData(ValueError):
    """A sampler has nothing to draw yet."""


class CheckpointError(ValueError):
    """A directory does not hold a whole, readable store."""


class NoSuchView(AttributeError, ValueError):
    """This store cannot show the field as one `[agents, capacity, ...]` array."""
