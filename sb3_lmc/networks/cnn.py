"""SB3's Nature CNN on a CPU, computed from its weights with no copy of the images but the one into floats."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn

from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.common.checks import InputError
from sb3_lmc.networks.edits import first_edit
from sb3_lmc.networks.ensemble import is_exporting

_LAYERS = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]
_STRIDE = 4
# Only oneDNN's kernels for x86 are known to be as fast in three dimensions as in two, and only for a batch.
_FOLDS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_FOLDED_ROWS = 8


def plain_layers(extractor: Any, images: Any) -> list[Any] | None:
    """The layers of `extractor`, if it is SB3's CNN as it was built and `nature_features` can take these images."""
    if type(extractor) is not NatureCNN or is_exporting() or torch.compiler.is_compiling():
        return None
    parts: list[Any] = [extractor.cnn, extractor.linear]
    if any(type(part) is not nn.Sequential for part in parts):
        return None
    layers = [*parts[0], *parts[1]]
    if list(map(type, layers)) != _LAYERS or first_edit([extractor, *parts, *layers]):
        return None
    first = layers[0]
    form = (first.kernel_size, first.stride, first.padding, first.dilation, first.groups)
    fits = form == ((2 * _STRIDE,) * 2, (_STRIDE,) * 2, (0, 0), (1, 1), 1) and images.ndim == 4
    return (
        layers
        if fits and images.is_cpu and (images.dtype, images.shape[1]) == (torch.uint8, first.in_channels)
        else None
    )


def nature_features(layers: list[Any], images: Tensor, scale: float) -> Tensor:
    """What the CNN with these `plain_layers` makes of `images` times `scale`.

    The CPU's convolutions want the channels last in memory, and transposing a batch costs a third of the first one.
    But its stride is 4, so each run of 4 pixels in a row can serve as the channels, and the frames as a third axis.
    """
    first, *rest = layers
    weight = first.weight if scale == 1 else first.weight * scale
    pixels = images.to(torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype)
    if _FOLDS and len(images) >= _FOLDED_ROWS and images.shape[3] % _STRIDE == 0 and images.is_contiguous():
        pixels, weight = (part.unflatten(3, (-1, _STRIDE)).movedim(4, 1) for part in (pixels, weight))
        hidden = nn.functional.conv3d(pixels, weight, first.bias, (1, _STRIDE, 1)).relu_().squeeze(2)
    else:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        hidden = nn.functional.conv2d(pixels, weight, first.bias, _STRIDE).relu_()
    for layer in rest[1:]:
        hidden = hidden.relu_() if type(layer) is nn.ReLU else layer.forward(hidden)
    return hidden


class MeanImages(nn.Module):
    """Takes the background out of each image, so that a CNN's gradients are about what differs between observations."""

    GAIN = 8  # What is left is faint: about a tenth of the range of a pixel.

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        named = parts_of(space)
        self.image_keys = [key for key, part in named.items() if is_image_space(part)]
        if not self.image_keys:
            raise InputError('`input_code="centred"` is for images, and these observations hold none. Use "none".')
        for number, key in enumerate(self.image_keys):
            self.register_buffer(f"mean_{number}", torch.full(named[key].shape or (), -1.0))

    def is_measured(self) -> bool:
        return next(self.buffers())[0, 0, 0].item() >= 0

    def measure(self, sample: Any) -> None:
        for key, mean in zip(self.image_keys, self.buffers(), strict=True):
            mean.copy_(torch.as_tensor((sample if key is None else sample[key]).mean(0)))

    def forward(self, observations: Any) -> Any:
        named = observations if isinstance(observations, dict) else {None: observations}
        pairs = zip(self.image_keys, self.buffers(), strict=True)
        # Subtracting from bytes would take a slow path, and a second array.
        named = named | {key: named[key].to(mean.dtype, copy=True).sub_(mean).mul_(self.GAIN) for key, mean in pairs}
        return named.get(None, named)
