"""Random shifts of images, as in DrQ (Kostrikov et al. 2021)."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from sb3_lmc.buffers.columns import parts_of


def image_sides(space: spaces.Space, normalize_images: bool) -> dict[Any, tuple[int, ...]]:
    """The height and width of each image that a policy with this `normalize_images` reads, by its key."""
    images = {key: part for key, part in parts_of(space).items() if is_image_space(part, False, not normalize_images)}
    shapes = {key: image.shape or () for key, image in images.items()}
    return {key: shape[1:] if shape[0] == min(shape) else shape[:2] for key, shape in shapes.items()}


def _shifted(images: Tensor, sides: tuple[int, ...], limit: int) -> Tensor:
    if images.shape[2:] != sides:
        return _shifted(images.movedim(3, 1), sides, limit).movedim(1, 3).contiguous()
    (height, width), padded = sides, nn.functional.pad(images, [limit] * 4, "replicate")
    corners = torch.randint(2 * limit + 1, (len(images), 2), device="cpu").tolist()
    return torch.stack([one[:, y : y + height, x : x + width] for one, (y, x) in zip(padded, corners, strict=True)])


def shifted(observations: Any, sides: dict[Any, tuple[int, ...]], limit: int) -> Any:
    """Move each image by up to `limit` pixels along each axis, and fill the gap with copies of its edge.

    The channels of an image, such as stacked frames, move together. The draws come from torch's global generator.

    :param sides: The `image_sides` of the observations' space.
    """
    named = observations if isinstance(observations, dict) else {None: observations}
    named = named | {key: _shifted(named[key], own, limit) for key, own in sides.items()}
    return named.get(None, named)
