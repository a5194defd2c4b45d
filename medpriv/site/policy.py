"""Refusing a request that a site's policy does not allow."""

import math
from collections.abc import Collection

from medpriv.models.cost import Cost
from medpriv.models.network import count_weights, kind_of
from medpriv.protocol.roster import Party
from medpriv.rounds.method import Method
from medpriv.rounds.plan import Group, Parties, Request
from medpriv.site.config import Policy
from medpriv.support.errors import MedprivError

# Far above what is useful. They keep even the forecast of a stranger's request quick.
_MOST_LAYERS, _MOST_ACTIVATIONS = 8, 2**32
_LEAST_EPSILON, _LEAST_DELTA = 0.01, 1e-12


def check_request(method: Method, request: Request, policy: Policy, party: Party | None) -> None:
    """This is decided from the request alone, never from a patient."""
    if policy.fixed_limits and method.name not in policy.allowed_methods:
        raise MedprivError(f"policy.methods does not allow {method.name}")
    if request.trust in method.refused_trusts:
        raise MedprivError(f"no site answers {method.name} under trust: {request.trust}")
    tiny = request.epsilon < _LEAST_EPSILON or request.delta < _LEAST_DELTA
    if request.epsilon > policy.max_epsilon or (tiny and policy.fixed_limits):
        raise MedprivError(
            f"it asks for epsilon {request.epsilon:g} and delta {request.delta:g}, and "
            f"policy.max_epsilon allows {_LEAST_EPSILON:g} to {policy.max_epsilon:g}"
        )
    earlier = request.inherited
    if earlier and earlier.epsilon > policy.max_epsilon and policy.fixed_limits:
        raise MedprivError(
            f"it starts from a release that cost epsilon {earlier.epsilon:g}, which the ledger "
            "would have to count. That is above policy.max_epsilon"
        )
    if request.trust == "aggregator" and not policy.raw_sums:
        raise MedprivError("it asks for raw sums without noise, which policy.raw_sums forbids")
    if request.parties:
        _check_parties(request.parties, policy, party)
    _check_networks(request, policy)


def check_cost(cost: Cost, policy: Policy) -> None:
    amounts = {
        "max_hours": cost.hours,
        "max_memory_gigabytes": cost.gigabytes,
        "max_disk_gigabytes": cost.disk / 1e9,
    }
    if passed := [f"policy.{key}" for key in amounts if amounts[key] > getattr(policy, key)]:
        raise MedprivError(f"it would take about {cost}, which is above {' and '.join(passed)}")


def check_group(group: Group, policy: Policy, party: Party, running: Parties | None) -> None:
    """Check who is in one round. A plan that is ``running`` here outlasts changes to the roster."""
    if not running:
        party.roster.require_sites(group.sites)
    if party.name not in group.sites:
        raise MedprivError("its secure sum does not include this site")
    if not (running or party.roster.holds(group.sites, group.keys_sha256)):
        raise MedprivError(
            "its keys are not those on this site's roster. If a site has replaced its keys, the "
            "coordinator needs the new line too"
        )
    if len(group.sites) < (fewest := fewest_sites(policy, (running or party.roster).sites)):
        raise MedprivError(
            f"its secure sum has {len(group.sites)} site(s), and policy.min_sites, which is more "
            f"than half of the roster unless set, asks for {fewest}"
        )


def fewest_sites(policy: Policy, among: Collection[str]) -> int:
    return policy.min_sites or len(among) // 2 + 1


def _check_parties(parties: Parties, policy: Policy, party: Party | None) -> None:
    if not party or policy.colluders is None:
        raise MedprivError("it asks for a secure sum, which needs a roster and policy.colluders")
    # With one honest site, that site adds all the noise, and any number may collude.
    if parties.colluders < policy.colluders and parties.honest > 1:
        raise MedprivError(
            f"it allows for {parties.colluders} colluding site(s), and policy.colluders asks for "
            f"{policy.colluders}"
        )


def _check_networks(request: Request, policy: Policy) -> None:
    task, weights = request.task, 0
    for network, training, features in request.networks():
        if features:
            features.require_channels(len(task.channels))
        inputs = features.components if features else len(task.channels)
        if kind_of(network).inputs(network, task) != inputs:
            raise MedprivError("its network does not fit its features")
        if training and training.steps > policy.max_steps:
            raise MedprivError(f"it asks for {training.steps} steps, above policy.max_steps")
        if training:
            network.require_trainable(training.steps, training.batch_size)
        widest = max(network.channels[0], len(task.channels), len(task.classes))
        batch = math.prod(network.patch) * (training.batch_size if training else 1)
        if policy.fixed_limits and (
            max(len(network.channels), network.residual_units, *network.blocks) > _MOST_LAYERS
            or batch * widest > _MOST_ACTIVATIONS
            or max(network.channels) ** 2 > policy.max_parameters
        ):
            raise MedprivError("its network or batch is too large")
        _check_weights(weights := weights + count_weights(network, task), policy)
    for further in request.further_weights():
        _check_weights(weights := weights + further, policy)


def _check_weights(weights: int, policy: Policy) -> None:
    if weights > policy.max_parameters:
        raise MedprivError(f"it has {weights:,} weights or more, above policy.max_parameters")
