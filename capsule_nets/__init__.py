"""Capsule networks for medical image segmentation."""

from capsule_nets.inspection import capsule_maps, vary_atoms
from capsule_nets.layers import ConvCapsule, LinearCapsule, MatrixCapsule, Reconstruction, Squash
from capsule_nets.losses import CapsuleLoss, FrameLoss, PretextLoss, margin_loss, masked_reconstruction_loss
from capsule_nets.nets import CapsuleOutput
from capsule_nets.nets.em_segcaps import EMSegCaps2D
from capsule_nets.nets.frames import FrameCapsule
from capsule_nets.nets.reference import load_reference_checkpoint
from capsule_nets.nets.segcaps import SegCaps2D, SegCaps3D
from capsule_nets.nets.ss_capsnet import SS3DCapsNet
from capsule_nets.nets.ucaps import UCaps3D
from capsule_nets.ops.routing import length, route, squash
from capsule_nets.training.soap import Soap

__version__ = "0.3.0"
__all__ = [
    "CapsuleLoss",
    "CapsuleOutput",
    "ConvCapsule",
    "EMSegCaps2D",
    "FrameCapsule",
    "FrameLoss",
    "LinearCapsule",
    "MatrixCapsule",
    "PretextLoss",
    "Reconstruction",
    "SS3DCapsNet",
    "SegCaps2D",
    "SegCaps3D",
    "Soap",
    "Squash",
    "UCaps3D",
    "capsule_maps",
    "length",
    "load_reference_checkpoint",
    "margin_loss",
    "masked_reconstruction_loss",
    "route",
    "squash",
    "vary_atoms",
]
