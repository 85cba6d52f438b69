"""The update rules as fused CPU kernels, in place on 1-D contiguous arrays: float32, or for the samplers float64.

Nothing here allocates or checks sizes. Weights are computed without fast math, so that they don't depend on how an
array is cut into calls.
"""

import math

import numpy as np

from sb3_lmc.jit.kernels import FAST_MATH, kernel
from sb3_lmc.jit.routines import Doubles, Floats, Reals, real_of, routine, tail
from sb3_lmc.optim._intrinsics import flush, multiply_add, stack_array
from sb3_lmc.optim.noise import CHUNK, SCRATCH, draw_chunk
from sb3_lmc.optim.rule import EULER, NOISE_ON_WEIGHTS, OVERDAMPED

# State that decays is set to zero below these sizes, before it or a product with it turns denormal and slow.
_TINY, _TINY_SQUARE = np.float32(1e-30), np.float32(1e-37)
_NO_NOISE = np.zeros(CHUNK, np.float32)


@routine(fastmath=FAST_MATH)
def _sum_of_squares(values: Reals, size: int) -> np.floating:
    total = real_of(values)(0)
    for i in range(size):
        total += values[i] * values[i]
    return total


@routine()
def _preconditioned_force(force: Reals, w: Reals, g: Reals, m: Reals, v: Reals, size: int, settings: Doubles) -> None:
    real = real_of(w)
    decay, bias, eps = real(settings[5]), real(settings[6]), real(settings[9])
    beta1, beta2 = real(settings[7]), real(settings[8])
    gain1, gain2 = real(1 - settings[7]), real(1 - settings[8])
    for i in range(size):
        slope = multiply_add(decay, w[i], g[i])
        first = flush(multiply_add(beta1, m[i], gain1 * slope), _TINY)
        second = flush(multiply_add(beta2, v[i], gain2 * slope * slope), _TINY_SQUARE)
        m[i], v[i] = first, second
        force[i] = multiply_add(bias, first / (np.sqrt(second) + eps), slope)


@routine()
def _plain_force(force: Reals, w: Reals, g: Reals, size: int, settings: Doubles) -> None:
    decay = real_of(w)(settings[5])
    for i in range(size):
        force[i] = multiply_add(decay, w[i], g[i])


@routine()
def _overdamped(w: Reals, force: Reals, z: Floats, size: int, settings: Doubles) -> None:
    real = real_of(w)
    lr, noise_size = real(settings[2]), real(settings[3])
    for i in range(size):
        w[i] += multiply_add(noise_size, z[i], -lr * force[i])


@routine()
def _euler(w: Reals, p: Reals, force: Reals, z: Floats, size: int, settings: Doubles) -> None:
    real = real_of(w)
    lr, noise_size, keep = real(settings[2]), real(settings[3]), real(settings[4])
    for i in range(size):
        w[i] = multiply_add(lr, p[i], w[i])
        p[i] = flush(multiply_add(keep, p[i], multiply_add(noise_size, z[i], -lr * force[i])), _TINY)


@routine()
def _semi_implicit(w: Reals, p: Reals, force: Reals, z: Floats, size: int, settings: Doubles) -> None:
    real = real_of(w)
    lr, on_momentum, on_weights, keep = real(settings[2]), real(settings[3]), real(0), real(settings[4])
    if settings[0] == NOISE_ON_WEIGHTS:
        on_momentum, on_weights = on_weights, on_momentum
    for i in range(size):
        normal = z[i]
        speed = flush(multiply_add(keep, p[i], multiply_add(on_momentum, normal, lr * force[i])), _TINY)
        p[i] = speed
        w[i] += multiply_add(on_weights, normal, -lr * speed)


@routine()
def sample_span(
    state: tuple[Reals, Reals, Reals, Reals, Reals],
    begin: int,
    end: int,
    idle: bool,
    settings: Doubles,
    key: int,
    counter: int,
    sums: Doubles,
    track: bool,
) -> None:
    """`sampler_step` for a part of the weights. It has the other arguments.

    :param state: The weights, gradient, mean, square and momentum.
    :param begin: The first weight to step, and `end` the one after the last.
    :param idle: Whether their gradient, mean, square and weight decay are all known to be 0. They are then not read.
    :param track: Whether to add to `sums`.
    """
    weights, gradient, mean, square, momentum = state
    pull, scratch = tail(stack_array(CHUNK, real_of(weights)), 0), tail(stack_array(SCRATCH, np.float32), 0)
    for i in range(0 if not idle else CHUNK if begin + CHUNK < end else end - begin):
        pull[i] = 0
    for start in range(begin, end, CHUNK):
        size = CHUNK if start + CHUNK < end else end - start
        w, g, p = tail(weights, start), tail(gradient, start), tail(momentum, start)
        z = tail(scratch, draw_chunk(scratch, key, counter + start, size)) if settings[3] else tail(_NO_NOISE, 0)
        if settings[1] and not idle:
            _preconditioned_force(pull, w, g, tail(mean, start), tail(square, start), size, settings)
        elif not idle:
            _plain_force(pull, w, g, size, settings)
        if settings[0] == OVERDAMPED:
            _overdamped(w, pull, z, size, settings)
        elif settings[0] == EULER:
            _euler(w, p, pull, z, size, settings)
        else:
            _semi_implicit(w, p, pull, z, size, settings)
        if track:
            sums[0] += settings[2] * settings[2] * _sum_of_squares(p if settings[0] == NOISE_ON_WEIGHTS else pull, size)
            sums[1] += settings[3] * settings[3] * _sum_of_squares(z, size)


@kernel(_nrt=False)
def sampler_step(
    weights: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    momentum: np.ndarray,
    settings: np.ndarray,
    key: int,
    counter: int,
    sums: np.ndarray,
) -> None:
    """One step of any sampler, with the noise at positions `counter` to `counter + weights.size` of stream `key`.

    With weights w, gradient g, `mean` m, `square` v, `momentum` P, normals z, step size η and noise size σ:

        g ← g + weight_decay w
        D = g + bias_factor m / (sqrt(v) + eps), after updating m and v; or D = g without preconditioning
        overdamped         w ← w - η D + σ z
        Euler              w ← w + η P;   P ← keep P - η D + σ z
        semi-implicit      P ← keep P + η D + σ z;   w ← w - η P
        noise on weights   P ← keep P + η D;   w ← w - η P + σ z

    :param settings: A `Rule` as a float64 vector; see `Sampler.kernel_settings`. Unused state may be empty.
    :param sums: float64[2] that gains Σ drift² and Σ (σ z)², or empty. The drift is η D, or η P for noise on weights.
    """
    state = (tail(weights, 0), tail(gradient, 0), tail(mean, 0), tail(square, 0), tail(momentum, 0))
    sample_span(state, 0, weights.size, False, settings, key, counter, sums, sums.size > 0)


@kernel(fastmath=False, _nrt=False)
def prior_update(weights: np.ndarray, rate: float, scale: float, key: int, counter: int) -> None:
    """w ← w - rate w + sqrt(2 rate) scale z, with the noise at positions `counter` to `counter + weights.size`."""
    real = weights.dtype.type
    pull, noise_size = real(-rate), real(math.sqrt(2 * rate) * scale)
    scratch = stack_array(SCRATCH, np.float32)
    for start in range(0, weights.size, CHUNK):
        w = weights[start : start + CHUNK]
        z = scratch[draw_chunk(scratch, key, counter + start, w.size) :]
        for i in range(w.size):
            w[i] += multiply_add(noise_size, z[i], pull * w[i])


@routine()
def adam_step(
    weights: Floats, gradient: Floats, mean: Floats, square: Floats, size: int, settings: Doubles, step: int
) -> None:
    """The update of `torch.optim.Adam` on `size` weights, without weight decay.

    :param settings: The learning rate, both betas, and eps.
    :param step: It counts this update too, so it starts at 1.
    """
    lr, beta1, beta2, eps = settings[0], settings[1], settings[2], settings[3]
    # Both bias corrections move into constants, which leaves one root and one division for each weight.
    correction = math.sqrt(1 - beta2 ** float(step))
    rate, floor = np.float32(-lr * correction / (1 - beta1 ** float(step))), np.float32(eps * correction)
    keep1, keep2, gain1, gain2 = np.float32(beta1), np.float32(beta2), np.float32(1 - beta1), np.float32(1 - beta2)
    for i in range(size):
        slope = gradient[i]
        first = flush(multiply_add(keep1, mean[i], gain1 * slope), _TINY)
        second = flush(multiply_add(keep2, square[i], gain2 * slope * slope), _TINY_SQUARE)
        mean[i], square[i] = first, second
        weights[i] = multiply_add(rate, first / (np.sqrt(second) + floor), weights[i])
