"""The base class of a user's own output head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray


class Head(ABC):
    """Turns a model's outputs into an answer. Give the class as a model's `head`.

    One instance serves all the inference threads, so `decode` should not change it.

    Attributes:
        names: The model's class names, if it has any.
        finds_objects: Whether `decode` gives boxes and not an attribute.
    """

    finds_objects: ClassVar[bool] = False

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @abstractmethod
    def decode(self, outputs: Sequence[NDArray[Any]]) -> Any:
        """Read the outputs for one image: host arrays, without the batch dimension.

        Returns:
            A dict fit for JSON, such as `{"text": "AB 123"}`, or None for no answer. With
            `finds_objects`, rows of x0, y0, x1, y1 in input pixels, score and class number, to
            which the model's confidence, labels and NMS are then applied.
        """
