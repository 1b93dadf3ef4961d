"""The data side: finding, checking, reading and preparing scans, and writing masks. It knows no network."""

from capsule_transforms.artifacts import RandomArtifact
from capsule_transforms.errors import InputError
from capsule_transforms.poses import RandomPose
from capsule_transforms.sources import download, write_phantom

__all__ = ["InputError", "RandomArtifact", "RandomPose", "download", "write_phantom"]
