"""What the checkpoints, trainers and run configs of 0.1 need, to go on with the loss they had."""

from typing import Any

from minidx.losses import Huber, InUnits, Loss, MultiLoss
from minidx.models.traced import Pass
from minidx.shapes.nested import leaves

VERSION = 2
"""Stored with a loss since 0.2, where a user's loss and `Huber`'s delta are in the user's units."""


def with_first_units(loss: Loss, net: Pass, output: Any = None) -> Loss:
    """0.1 gave every loss standardized values, except after an ensemble or in a derived model."""
    output = net.output if output is None else output
    if isinstance(loss, MultiLoss):
        members = zip(loss.losses, output, strict=True)
        losses = [with_first_units(inner, net, member) for inner, member in members]
        return MultiLoss(*losses, weights=loss.weights)
    last = {y for visit, _, _ in net.unstandardized for y in leaves(visit.output)}
    if not last.isdisjoint(leaves(output)):
        is_same = loss._standardizes() and not isinstance(loss, Huber)
        return loss if is_same else InUnits(loss, "standardized")
    return loss if net.units.keys().isdisjoint(leaves(output)) else InUnits(loss, "original")
