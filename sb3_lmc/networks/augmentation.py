"""Random shifts of images, as in DrQ (Kostrikov et al. 2021)."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import Tensor, nn

from sb3_lmc.buffers.columns import parts_of


def image_sides(space: spaces.Space, extractor: nn.Module) -> dict[Any, tuple[int, ...]]:
    """The height and width of each image, by its key: a Box of three axes that the extractor doesn't just flatten.

    Channels come first, as SB3 lays them out, unless the last axis is the shortest.
    """
    readers: Any = extractor.extractors if isinstance(extractor, CombinedExtractor) else {}
    flattened = {key for key, reader in readers.items() if isinstance(reader, nn.Flatten)}
    boxes = {key: part.shape for key, part in parts_of(space).items() if isinstance(part, spaces.Box)}
    shapes = {key: shape for key, shape in boxes.items() if len(shape) == 3 and key not in flattened}
    return {key: shape[:2] if shape[2] < min(shape[:2]) else shape[1:] for key, shape in shapes.items()}


class RandomShifts:
    """The shifts of one update. A batch keeps its shifts in every network that reads it.

    :param limit: The most pixels by which an image moves along each axis.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._drawn: dict[int, tuple[Any, list[list[int]]]] = {}  # It holds each batch, so that no id is reused.

    def _moved(self, images: Tensor, sides: tuple[int, ...], corners: list[list[int]]) -> Tensor:
        if images.shape[2:] != sides:
            return self._moved(images.movedim(3, 1), sides, corners).movedim(1, 3).contiguous()
        (height, width), padded = sides, nn.functional.pad(images, [self.limit] * 4, "replicate")
        return torch.stack([one[:, y : y + height, x : x + width] for one, (y, x) in zip(padded, corners, strict=True)])

    def apply(self, inputs: Any, batch: Any, sides: dict[Any, tuple[int, ...]]) -> Any:
        """Move the images of each observation together, and fill the gap with copies of their edges.

        The draws come from torch's global generator.

        :param inputs: What a network has made of the `batch`, such as its centred images.
        :param batch: The observations.
        :param sides: The `image_sides` of their space.
        """
        named = inputs if isinstance(inputs, dict) else {None: inputs}
        if id(batch) not in self._drawn:
            size = (len(next(iter(named.values()))), 2)
            self._drawn[id(batch)] = batch, torch.randint(2 * self.limit + 1, size, device="cpu").tolist()
        named = named | {key: self._moved(named[key], own, self._drawn[id(batch)][1]) for key, own in sides.items()}
        return named.get(None, named)
