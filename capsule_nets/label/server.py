"""MONAI Label's server, closed to other machines and to web pages."""

import ipaddress
import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Request
from fastapi.responses import JSONResponse, RedirectResponse

from capsule_nets.hardware import reuse_freed_memory
from capsule_nets.inference.segmenter import Segmenter
from capsule_nets.label.versions import Versions
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import is_picture, suffix_of

logger = logging.getLogger(__name__)
ENDINGS = (".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")  # Of whole scans.
# These relay requests to another host, or have the browser load scripts from one.
UNUSED_PATHS = ("/proxy", "/docs", "/ohif")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def guard(is_local: bool, has_labels: Callable[[], object]) -> Callable:
    """Refuse web pages, which can reach a local server from the browser, also by pointing a name at 127.0.0.1."""

    async def check(request: Request, proceed: Callable) -> Any:
        own = f"{request.url.scheme}://{request.url.netloc}"
        if request.headers.get("origin", own) != own or (is_local and not is_loopback(request.url.hostname)):
            return JSONResponse({"detail": "Other web origins and host names are not allowed."}, 403)
        if request.url.path.startswith(UNUSED_PATHS):
            return JSONResponse({"detail": "Not Found"}, 404)
        try:
            # A training runs in a process of its own, whose errors a client shows only as a status.
            if request.method == "POST" and request.url.path.startswith("/train") and not has_labels():
                raise InputError("No label has been submitted yet. Submit one, and train again.")
            return RedirectResponse("/info/") if request.url.path == "/" else await proceed(request)
        except InputError as error:
            return JSONResponse({"detail": str(error)}, 400)

    return check


def serve(
    model: Path, studies: Path, labels: list[str] | None, output: Path | None, host: str, port: int, device: str
) -> None:
    if not studies.is_dir():
        raise InputError(f"{studies.absolute()} is not a folder. Set --studies to the folder of your scans.")
    model, studies = model.resolve(), studies.resolve()
    name = re.sub(r"[^A-Za-z0-9_-]", "_", model.name)  # It becomes part of an address.
    output = (output or studies / "models" / name).resolve()
    Versions(model, output, device, labels)
    if labels:
        pictures = {is_picture(path) for path in studies.iterdir() if suffix_of(path)} == {True}
    else:
        pictures = Segmenter.load(model, device=device).plan.pictures
    conf = {"name": name, "model": str(model), "output": str(output), "device": device}
    settings = {
        "APP_DIR": str(Path(__file__).parent),
        "STUDIES": str(studies),
        "APP_CONF": json.dumps(conf | {"labels": json.dumps(labels), "dimension": "2" if pictures else "3"}),
        "DATASTORE_FILE_EXT": json.dumps([f"*{ending}" for ending in (ENDINGS[4:] if pictures else ENDINGS[:4])]),
        "SESSION_PATH": str(output / "sessions"),
        "SERVER_PORT": str(port),
        "INFER_CONCURRENCY": "1",
    }
    # MONAI Label reads these when it is imported, here and in its training processes. Those need a PYTHONPATH too.
    os.environ.update({f"MONAI_LABEL_{key}": value for key, value in settings.items()})
    os.environ.setdefault("PYTHONPATH", "")
    from monailabel import config

    config.settings.MONAI_LABEL_CORS_ORIGINS = [f"http://{host}:{port}"]  # Its training fails if this is in os.environ.
    from monailabel.app import app
    from monailabel.interfaces.utils.app import app_instance

    app.middleware("http")(guard(is_loopback(host), lambda: app_instance().datastore().get_labeled_images()))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    if not is_loopback(host):
        logger.warning("There is no login: whoever reaches %s can read and change the scans and labels.", host)
    reuse_freed_memory()
    uvicorn.run(app, host=host, port=port)
