"""The bundles and the data set overlays, as package data."""
