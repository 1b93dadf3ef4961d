"""The data side: finding, checking, reading and preparing scans, and writing masks. It knows no network."""

from capsule_transforms.augmentation.artifacts import RandomArtifact
from capsule_transforms.augmentation.poses import RandomPose
from capsule_transforms.datasets.sources import download, write_phantom
from capsule_transforms.errors import InputError
from capsule_transforms.preprocessing.familiarity import CheckScand
from capsule_transforms.preprocessing.intensity import Normalised, RemoveStripesd
from capsule_transforms.preprocessing.loading import LoadScand
from capsule_transforms.preprocessing.resampling import Resampled
from capsule_transforms.preprocessing.restoring import KeepLargestd, RestoreAxesd, RestoreClassesd

__all__ = [
    "CheckScand",
    "InputError",
    "KeepLargestd",
    "LoadScand",
    "Normalised",
    "RandomArtifact",
    "RandomPose",
    "RemoveStripesd",
    "Resampled",
    "RestoreAxesd",
    "RestoreClassesd",
    "download",
    "write_phantom",
]
