"""Many boxes or many labels as one artist. An artist for each would take most of a second to draw."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D, IdentityTransform
from numpy.typing import ArrayLike

DIGIT_WIDTH, DIGIT_HEIGHT = 0.64, 0.73  # in matplotlib's default font, as shares of the font size


def add_boxes(
    ax: Axes, left: ArrayLike, right: ArrayLike, middle: ArrayLike, height: float | np.ndarray, **style: Any
) -> PolyCollection:
    """Rectangles from `left` to `right`, centred vertically on `middle`, in data coordinates."""
    left, right, centre = np.broadcast_arrays(left, right, middle)
    low, high = centre - height / 2, centre + height / 2
    # An array is the quick way in, though matplotlib's annotations ask for a sequence.
    corners: Any = np.array([[left, low], [left, high], [right, high], [right, low]]).transpose(2, 0, 1)
    boxes = PolyCollection(corners, **style)
    ax.add_collection(boxes, autolim=False)
    return boxes


def add_labels(
    ax: Axes, texts: Sequence[str], x: ArrayLike, y: ArrayLike, size: float, colours: str | np.ndarray
) -> PathCollection:
    """Short texts of `size` points, each centred on its (x, y) in data coordinates."""
    labels = PathCollection(
        [_outline(text) for text in texts],
        sizes=[size**2],
        offsets=np.column_stack(np.broadcast_arrays(x, y)),
        offset_transform=ax.transData,
        transform=IdentityTransform(),
        facecolors=colours,
        linewidths=0,
        snap=False,
        clip_on=False,
        zorder=4,
    )
    ax.add_collection(labels, autolim=False)
    return labels


@lru_cache(maxsize=4096)
def _outline(text: str) -> Path:
    path = TextPath((0, 0), text, size=1)
    x = np.asarray(path.vertices)[path.codes != Path.CLOSEPOLY, 0]
    return Affine2D().translate(-(x.min() + x.max()) / 2, -DIGIT_HEIGHT / 2).transform_path(path)
