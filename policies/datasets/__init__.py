"""Trajectory datasets. Reading and writing them needs no torch."""

from policies.datasets.dataset import Dataset, describe_unreadable
from policies.datasets.formats import open_dataset
from policies.datasets.trajectory import Trajectory, UnreadableError, UnreadableTrajectory

__all__ = [
    "Dataset",
    "Trajectory",
    "UnreadableError",
    "UnreadableTrajectory",
    "describe_unreadable",
    "open_dataset",
]
