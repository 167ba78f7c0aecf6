"""The pictures of the small environments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

OFF, ON, RIGHT, WRONG, GAP = range(5)
_COLOURS = np.array([[222, 226, 230], [52, 101, 164], [64, 160, 90], [214, 69, 65], [255, 255, 255]], np.uint8)
_CELL = 32
_MARGIN = 2


class DrawnAsCells(ParallelEnv):
    """An environment whose picture is rows of coloured cells."""

    def __init__(self, name: str, render_mode: str | None) -> None:
        self.metadata = {"name": name, "render_modes": ["rgb_array"], "render_fps": 3}
        self.render_mode = render_mode

    def cells(self) -> Sequence[Any]:
        """Rows of equal length, of the colours above."""
        raise NotImplementedError

    def render(self) -> np.ndarray | None:
        if self.render_mode != "rgb_array":
            return None
        colours = _COLOURS[np.array(self.cells(), int)]
        rows, columns, _ = colours.shape
        picture = np.full((rows, _CELL, columns, _CELL, 3), 255, np.uint8)
        picture[:, _MARGIN:-_MARGIN, :, _MARGIN:-_MARGIN] = colours[:, None, :, None]
        return picture.reshape(rows * _CELL, columns * _CELL, 3)
