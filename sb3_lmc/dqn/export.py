"""Writes a DQN agent's deployed policy to one file, which has first been run and compared with `predict`."""

import contextlib
import copy
import io
import logging
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from sb3_lmc.buffers import EpisodeReplayBuffer
from sb3_lmc.buffers.actions import ActionNumbers
from sb3_lmc.buffers.batches import CURRENT
from sb3_lmc.buffers.columns import parts_of
from sb3_lmc.common.checks import InputError, integer, require_extra
from sb3_lmc.dqn.actors import Actor
from sb3_lmc.dqn.explore.actor import MEMORY_SIZE, ExplorerActor
from sb3_lmc.dqn.export_graph import DeployedPolicy, Preprocess, moments_of
from sb3_lmc.dqn.export_memory import LoopBreaker
from sb3_lmc.dqn.learners.cache import chooses_actions
from sb3_lmc.dqn.masks import checked_masks
from sb3_lmc.dqn.survey import observations_at
from sb3_lmc.persistence.files import atomic_write

# The check plays _EPISODES made-up episodes as one batch, for _STEPS steps. Each cycles through _EACH observations.
_EPISODES, _STEPS, _EACH = 32, 8, 4
_TIE = 1e-5  # Another runtime may order two values differently if their relative difference is below this.

Runner = Callable[..., list[np.ndarray]]


class Source(NamedTuple):
    """What an agent's export is made from."""

    policy: Any
    actor: Actor
    predict: Callable[..., Any]
    numbering: ActionNumbers
    buffer: Any
    statistics: VecNormalize | None
    transposes_images: bool
    """Whether the env's images have their channels last."""
    mask_shape: list[int] | None
    """The shape of one action mask, or None for an agent that takes none."""


def transposes_images(env: VecEnv) -> bool:
    """Whether a wrapper moves the channels of the env's images to the front."""
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecTransposeImage) and not env.skip and env.observation_space != env.venv.observation_space:
            return True
        env = env.venv
    return False


def statistics_of(given: Any, space: spaces.Space, trained_with: bool | None) -> VecNormalize | None:
    """A `VecNormalize`, or the one in a file, if it normalises observations.

    :param trained_with: Whether the agent's observations were normalised in training, if that is known.
    """
    if isinstance(given, str | os.PathLike):
        given = pickle.loads(Path(given).read_bytes())
    if given is not None and not isinstance(given, VecNormalize):
        raise InputError(f"`vec_normalize` must be a VecNormalize or the file it saved, not a {type(given).__name__}.")
    statistics = given if given is not None and given.norm_obs else None
    if statistics is None and trained_with:
        raise InputError(
            "This model was trained on observations that VecNormalize normalised, and the file must hold those "
            "statistics. Give `vec_normalize=`, as the wrapper or as the file that it saved."
        )
    if statistics is not None and trained_with is False:
        raise InputError("This model was trained on raw observations. Export it without a VecNormalize's statistics.")
    shapes = {name: part.shape for name, part in parts_of(space).items()}
    if any(shapes.get(name) != moments.mean.shape for name, moments in moments_of(statistics).items()):
        raise InputError(f"The VecNormalize is for other observations than {space}. Give the one from training.")
    return statistics


def _loop_breaker(source: Source, size: int | None) -> LoopBreaker | None:
    actor = source.actor
    if not (isinstance(actor, ExplorerActor) and actor.exploit_remembers()):
        if size is not None:
            raise InputError("`memory_size` is for a policy with a memory, and this one has none. Leave it out.")
        return None
    settings, counter = actor.explorer.settings, actor.explorer.counter
    if callable(settings.state_key):
        raise InputError(
            "The memory tells states apart by your `state_key` function, and a file can't hold Python code. Give "
            "`state_key` as a list of Dict keys, or export the model with `memory=False`."
        )
    assert counter.key is not None
    slots = MEMORY_SIZE if size is None else integer("memory_size", size, at_least=2 * _EACH)
    weight = settings.loop_breaker * counter.categorical
    return LoopBreaker(counter.key, weight, actor.best_repeats(), slots, source.numbering)


def _given_space(source: Source) -> Any:
    return getattr(source.policy, "given_space", source.policy.observation_space)


def _is_transposed(source: Source, part: spaces.Space) -> bool:
    return source.transposes_images and is_image_space(part)


def _deployed(source: Source, memory_size: int | None) -> DeployedPolicy:
    if method := chooses_actions(source.policy):
        raise InputError(
            f"The policy chooses its actions by its own `{method}`, and `export` writes one that is greedy on Q. "
            "Give `model.policy` to one of torch's exporters instead."
        )
    parts = {
        name: Preprocess(part.shape or (), _is_transposed(source, part), source.statistics, name)
        for name, part in parts_of(_given_space(source)).items()
    }
    breaker = _loop_breaker(source, memory_size)
    return DeployedPolicy(source.policy.q_net, parts, source.numbering, source.mask_shape is not None, breaker)


def _probes(source: Source, rng: np.random.Generator) -> dict[Any, np.ndarray]:
    """Observations to check with, by part and before `VecNormalize`: up to half from replay, and the rest random."""
    count, buffer, stored = _EPISODES * _EACH, source.buffer, None
    if isinstance(buffer, EpisodeReplayBuffer) and buffer.size():
        stored = observations_at(buffer, rng.integers(buffer.size() * buffer.n_envs, size=count // 2), CURRENT)
    found, order = {}, rng.permutation(count)
    for name, part in copy.deepcopy(parts_of(_given_space(source))).items():
        part.seed(int(rng.integers(2**31)))
        if (moments := moments_of(source.statistics).get(name)) is not None:
            rows = rng.normal(moments.mean, np.sqrt(moments.var), (count, *moments.mean.shape)).astype(part.dtype)
        else:
            rows = np.array([part.sample() for _ in range(count)], part.dtype)
        if stored is not None:
            rows[: count // 2] = (stored if name is None else stored[name]).reshape(-1, *rows.shape[1:])
        found[name] = rows[order]
    return found


def _random_masks(source: Source, rng: np.random.Generator) -> np.ndarray:
    """A mask for each episode of the check. Each allows at least one action."""
    shape, numbering = source.mask_shape or [], source.numbering
    masks, rows = rng.random((_EPISODES, *shape)) < 0.6, np.arange(_EPISODES)
    if len(numbering.sizes) > 1 and shape == [sum(numbering.sizes)]:
        masks[
            rows[:, None], rng.integers(numbering.sizes, size=(_EPISODES, len(numbering.sizes))) + numbering.offsets
        ] = True
    else:
        masks.reshape(_EPISODES, -1)[rows, rng.integers(numbering.count, size=_EPISODES)] = True
    return masks


class _Step(NamedTuple):
    """One step of the check, with a row for each episode."""

    inputs: tuple
    """The file's inputs, without the memory."""
    seen: Any
    """The observations as `predict` takes them."""
    masks: np.ndarray | None


def _steps(source: Source) -> list[_Step]:
    rng, parts, steps = np.random.default_rng(0), parts_of(_given_space(source)), []
    probes = _probes(source, rng)
    for step in range(_STEPS):  # The observations repeat, so that the loop breaker affects the actions.
        raw = {name: rows[step % _EACH :: _EACH] for name, rows in probes.items()}
        given = {
            name: torch.tensor(np.ascontiguousarray(np.moveaxis(rows, 1, -1)))
            if _is_transposed(source, parts[name])
            else torch.tensor(rows)
            for name, rows in raw.items()
        }
        seen: Any = raw.get(None, raw)
        seen = seen if source.statistics is None else source.statistics.normalize_obs(seen)
        masks = None if source.mask_shape is None else _random_masks(source, rng)
        steps.append(_Step((given.get(None, given), *([] if masks is None else [torch.tensor(masks)])), seen, masks))
    return steps


def _empty_memory(policy: DeployedPolicy) -> tuple[Tensor, ...]:
    if (breaker := policy.loop_breaker) is None:
        return ()
    return (torch.zeros(_EPISODES, breaker.size, 1 + breaker.n_actions, dtype=torch.int64),)


def _scores(policy: DeployedPolicy, step: _Step, memory: tuple[Tensor, ...]) -> tuple[np.ndarray, np.ndarray]:
    """What the policy maximises, and for each row the difference that rounding can explain."""
    seen, count = policy.observed(step.inputs[0]), policy.numbering.count
    scores = values = policy.q_net(seen)
    legal = checked_masks(np.ones(count) if step.masks is None else step.masks, _EPISODES, policy.numbering)
    if (breaker := policy.loop_breaker) is not None:
        scores = breaker.scores(values, torch.tensor(legal), *breaker.locate(seen, *memory))
    return np.where(legal, scores.numpy(), -np.inf), _TIE * values.abs().amax(1).numpy()


def _check(source: Source, policy: DeployedPolicy, run: Runner, steps: list[_Step]) -> None:
    """Refuse a file that chooses other actions than `predict`, except between actions of nearly equal value."""
    state, memory, rows = None, _empty_memory(policy), np.arange(_EPISODES)[:, None]
    in_step, numbering = np.ones(_EPISODES, bool), source.numbering
    for number, step in enumerate(steps):
        options = {} if step.masks is None else {"action_masks": step.masks}
        expected, state = source.predict(step.seen, state, np.full(_EPISODES, number == 0), True, **options)
        if state is not None and not memory:
            raise InputError(
                f"{type(source.actor).__name__} keeps its own state between steps, which `export` can't put in a file."
            )
        actions, *rest = run(*step.inputs, *memory)
        ours, theirs = (numbering.outputs(numbering.numbers(one)) for one in (actions, expected))
        scores, tolerance = _scores(policy, step, memory)
        is_tie = abs(scores[rows, ours] - scores[rows, theirs]) <= tolerance[:, None]
        memory = tuple(map(torch.tensor, rest))
        if wrong := np.count_nonzero(in_step & ((ours != theirs) & ~is_tie).any(1)):
            raise InputError(
                f"The exported policy chose another action than `predict` for {wrong} of {_EPISODES} observations, so "
                "no file was written. It is greedy on `q_net`. An override of `predict` or of the actor's `exploit` is "
                "not exported, nor is a layer that is random or that branches on its input."
            )
        if memory:  # After a tie the two remember different actions.
            in_step &= (ours == theirs).all(1)


def _as_runner(module: Any) -> Runner:
    return lambda *inputs: [output.numpy() for output in tree_leaves(module(*inputs))]


def _program(policy: DeployedPolicy, example: tuple) -> Any:
    any_batch = tree_map(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
    return torch.export.export(policy, example, dynamic_shapes=any_batch)


def _torchscript(policy: DeployedPolicy, example: tuple) -> tuple[bytes, Runner]:
    torch.jit.save(torch.jit.trace(policy, example, check_trace=False), file := io.BytesIO())
    return file.getvalue(), _as_runner(torch.jit.load(io.BytesIO(file.getvalue())))


def _torch_export(policy: DeployedPolicy, example: tuple) -> tuple[bytes, Runner]:
    torch.export.save(_program(policy, example), file := io.BytesIO())
    return file.getvalue(), _as_runner(torch.export.load(io.BytesIO(file.getvalue())).module())


def _onnx(policy: DeployedPolicy, example: tuple) -> tuple[bytes, Runner]:
    import onnxruntime

    remembers = policy.loop_breaker is not None
    inputs = ["observation" if name is None else name for name in policy.names]
    inputs += ["action_masks"] * policy.masked + ["memory"] * remembers
    outputs = ["action"] + ["next_memory"] * remembers
    taken = {*inputs[len(policy.names) :], *outputs}
    inputs[: len(policy.names)] = [f"observation.{n}" if n in taken else n for n in inputs[: len(policy.names)]]
    program: Any = torch.onnx.export(
        _program(policy, example), input_names=inputs, output_names=outputs, dynamo=True, verbose=False
    )
    content, options = program.model_proto.SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(*given: Any) -> list[np.ndarray]:
        return session.run(None, {name: one.numpy() for name, one in zip(inputs, tree_leaves(given), strict=True)})

    return content, run


_FORMATS = {".onnx": _onnx, ".pt2": _torch_export, ".pt": _torchscript}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporters' many irrelevant warnings. `_check` finds any real difference in the actions."""
    level = (log := logging.getLogger("torch.onnx")).level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        log.setLevel(level)


def write(source: Source, path: str | os.PathLike[str], memory_size: int | None) -> None:
    """The agent's `export`, which describes the last two arguments."""
    if not isinstance(path, str | os.PathLike) or (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise InputError(
            f"`export` needs a path that ends in .onnx, .pt2 (torch.export) or .pt (TorchScript), and got {path!r}."
        )
    if suffix == ".onnx":
        require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    policy, steps = _deployed(source, memory_size), _steps(source)
    # With fewer than two rows, an exporter would fix the size of the batch.
    example = tree_map(lambda tensor: tensor[:2].clone(), (*steps[0].inputs, *_empty_memory(policy)))
    with _quietly():
        content, run = _FORMATS[suffix](policy, example)
        _check(source, policy, run, steps)
    with atomic_write(path) as file:
        file.write(content)
