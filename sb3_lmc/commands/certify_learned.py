"""`sb3-lmc certify ENV_ID`: learn a policy with our tightest rule whose assumptions hold."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from pathlib import Path
from typing import Any

from sb3_lmc.certificates.plots import bound_figure, save_figure, visits_figure
from sb3_lmc.certificates.results import CERTIFICATE_FORMAT, rounded
from sb3_lmc.commands.certify_output import CERTIFICATE, Output
from sb3_lmc.commands.env_options import finite_problem, given
from sb3_lmc.common.checks import integer
from sb3_lmc.mdp import FiniteMDP
from sb3_lmc.persistence.files import atomic_write
from sb3_lmc.tabular import BPIUCRL, RFUCRL, AssumptionError
from sb3_lmc.tabular.certified import CertifiedAlgorithm
from sb3_lmc.tabular.known_model import is_vouched_for


def _build(options: argparse.Namespace) -> tuple[CertifiedAlgorithm, FiniteMDP | None]:
    """The agent, and the env's model if there is one."""
    env, model, settings = finite_problem(options)
    agent = (RFUCRL if options.reward_free else BPIUCRL)(
        "TabularPolicy",
        env,
        epsilon=options.epsilon,
        threshold="mixture",
        replan_growth=options.replan_growth,
        stopping="variance" if options.reward_free else "gap",
        seed=options.seed,
        **given(options, "delta"),
        **settings,
    )
    return agent, model


def _findings(agent: CertifiedAlgorithm, model: FiniteMDP | None) -> dict[str, Any]:
    """The agent's certificate as plain data, with the true gap if there is a model."""
    gap = None
    if model is not None and not agent.certificate.violation:
        policy = agent.plan(model) if isinstance(agent, RFUCRL) else agent.policy
        gap = max(model.optimal_value() - model.evaluate(policy.table), 0.0)
    certificate = agent.certificate
    bound = certificate.bound if math.isfinite(certificate.bound) else None
    return {**dataclasses.asdict(certificate), "bound": bound, "true_gap": gap}


def _caption(agent: CertifiedAlgorithm) -> str:
    """The verdict and the final numbers, for the plot."""
    proof = agent.certificate
    if proof.violation:
        return f"Nothing is certified. {proof.violation}"
    text = (
        f"{'Certified' if proof.certified else 'Not certified'} at ε = {proof.epsilon:g}: with probability "
        f"{1 - proof.delta:.12g}, the gap is at most {rounded(proof.bound, True, 4)}, from {proof.episodes:,} episodes."
    )
    if isinstance(agent, BPIUCRL):
        text += f" As an estimate that is no guarantee, the policy is worth about {agent.estimated_return():.4g}."
    return text


def _report(agent: CertifiedAlgorithm, model: FiniteMDP | None, options: argparse.Namespace, folder: Path) -> None:
    """Save the agent, the certificate and the plots, and print what was proved."""
    # Saved before anything slow, which a second Ctrl-C may cut short.
    agent.save(folder / "agent.zip")
    unfinished, needed, vouched = not (agent.certificate.certified or agent.certificate.violation), None, None
    if unfinished:
        with contextlib.suppress(KeyboardInterrupt):
            needed = agent.episodes_needed()
    if unfinished and isinstance(agent, BPIUCRL):
        vouched = _findings(agent, model)
        agent.save(folder / "vouched.zip")
        agent.recommend = "estimated"
        agent.learn(0, log_interval=None, reset_num_timesteps=False).save(folder / "agent.zip")
    found, certificate = _findings(agent, model), agent.certificate
    rule = f"{type(agent).__name__} with the {'variance' if options.reward_free else 'gap'} rule, the mixture threshold"
    rule += " and pooled counts" if agent.stationary else " and counts for each step"
    words = [f"{name}:{value}" for name, value in (options.env_kwargs or {}).items()]
    record = {"format_version": CERTIFICATE_FORMAT, "env_id": options.env_id, "env_kwargs": words}
    record |= {"rule": rule, **found, "episodes_needed": 0 if certificate.certified else needed, "vouched": vouched}
    with atomic_write(folder / CERTIFICATE) as file:
        file.write(json.dumps(record, indent=2).encode())
    if agent.bound_history:
        title = (
            f"{'The plans of ' * options.reward_free}agent.zip, learned by {type(agent).__name__} in {options.env_id}"
        )
        save_figure(bound_figure(agent, title, _caption(agent)), folder / "bound.png")
        save_figure(visits_figure(agent, title), folder / "visits.png")

    print(f"Env: {certificate.env}\nRule: {rule}")
    print("Assumptions:", *(f"  - {line}" for line in certificate.assumptions), sep="\n")
    source = "simulated from the env's model" if agent.simulate else "stepped in the env"
    print(f"Episodes: {certificate.episodes:,}, {source}")
    print(f"Bound: {certificate.bound:.4g} (epsilon {certificate.epsilon:g}, delta {certificate.delta:g})")
    if found["true_gap"] is not None:
        label = "True gap" if is_vouched_for(agent.env) else "Gap in the env's own model"
        print(f"{label}: {found['true_gap']:.4g}" + (", under the env's own rewards" if options.reward_free else ""))
    if vouched:
        print(
            "That is for agent.zip, the policy with the best estimated return. vouched.zip has the best guaranteed "
            f"return, and a bound of {rounded(vouched['bound'], True, 4)}."
        )
    if unfinished and not certificate.certified:
        print("Episodes still needed:", f"roughly {needed:.2g}" if needed else "too many to estimate")
    print(f"Saved the agent, its certificate and the plots in {folder}")


def learn_and_certify(options: argparse.Namespace) -> int:
    """Run this form of the command, and return its exit status."""
    budget = None if options.budget is None else integer("--budget", options.budget, at_least=1)
    output = Output(options.out, options.env_id, ("agent.zip", "vouched.zip", "bound.png", "visits.png"))
    agent, model = _build(options)
    output.prepare()
    budget = budget or (10**20 if agent.simulate else 10**8)
    try:
        agent.learn(budget, log_interval=None, progress_bar=sys.stderr.isatty())
    except (AssumptionError, KeyboardInterrupt):
        # Ctrl-C may have come in the middle of planning.
        with contextlib.suppress(AssumptionError):
            agent.learn(0, log_interval=None)
        _report(agent, model, options, output.claim())
        raise
    _report(agent, model, options, output.claim())
    result = agent.certificate
    if result.certified:
        subject = "every plan" if options.reward_free else "the policy"
        print(
            f"Certified: with probability {1 - result.delta:.12g}, {subject} is within {result.epsilon:g} of optimal."
        )
        return 0
    cause, fix = f"the budget of {budget:.6g} steps ended", "Raise --budget or --epsilon"
    if agent.num_timesteps < budget:
        cause, fix = "the counts reached their limit", "Lower --replan-growth or raise --epsilon"
    print(f"Not certified: {cause} with the bound at {result.bound:.4g}, above {result.epsilon:g}. {fix}.")
    return 1
