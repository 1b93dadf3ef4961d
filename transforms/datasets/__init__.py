"""From a folder to cases, people, folds and a fingerprint of each case."""
