"""What segmenting says of new scans: their volumes in scans.csv, and a page with the most doubtful first."""

from collections.abc import Sequence

from capsule_nets.analysis.outlines import outlined_views
from capsule_nets.analysis.pages import csv_text, legend_of, page
from capsule_nets.inference.segmenter import Segmentation
from capsule_transforms.io.scans import Scan

VIEW_PIXELS = 260


def review_of(name: str, scan: Scan, found: Segmentation) -> dict:
    """Return all that :func:`review_files` needs of one scan."""
    return {
        "scan": name,
        "is_picture": found.plan.pictures,
        "sizes": {label: size if found.plan.pictures else size / 1000 for label, size in found.volumes.items()},
        "doubt": found.doubt,
        "warning": found.warning,
        "views": outlined_views(scan, found.classes, VIEW_PIXELS),
    }


def review_files(records: Sequence[dict]) -> dict[str, str]:
    rows = (
        (each["scan"], label, *((None, size) if each["is_picture"] else (size, None)), each["doubt"], each["warning"])
        for each in sorted(records, key=lambda each: each["scan"])
        for label, size in each["sizes"].items()
    )
    ranked = sorted(records, key=lambda each: (-each["doubt"], each["scan"]))
    return {
        "scans.csv": csv_text(("scan", "class", "volume_ml", "area_pixels", "doubt", "warning"), rows),
        "scans.html": page("scans.html", scans=[each | {"legend": legend_of(each["sizes"])} for each in ranked]),
    }
