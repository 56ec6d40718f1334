"""Losses. Each computes one value per row, and training minimizes their (weighted) mean."""

from minidx.losses.base import Loss, loss_function
from minidx.losses.classification import BCE, BCEWithLogits, CrossEntropy, Focal, Hinge, KLDiv
from minidx.losses.multi import InUnits, MultiLoss
from minidx.losses.regression import L1, MSE, CosineDistance, GaussianNLL, Huber, Quantile

__all__ = [
    "BCE",
    "L1",
    "MSE",
    "BCEWithLogits",
    "CosineDistance",
    "CrossEntropy",
    "Focal",
    "GaussianNLL",
    "Hinge",
    "Huber",
    "InUnits",
    "KLDiv",
    "Loss",
    "MultiLoss",
    "Quantile",
    "loss_function",
]
