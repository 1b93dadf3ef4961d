"""A MONAI Label app for a run or a bundle. ``main.py`` and ``server.py`` need MONAI Label; ``install.py`` gets it."""
