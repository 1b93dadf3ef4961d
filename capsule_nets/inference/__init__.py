"""Applying trained models to scans."""
