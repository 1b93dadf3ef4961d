"""Training patches and their augmentation, and the corruptions of the robustness study."""
