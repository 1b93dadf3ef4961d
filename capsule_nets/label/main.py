"""The app. MONAI Label finds it by this file's name, in the server and in each training process."""

import json
from pathlib import Path

from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.random import Random

from capsule_nets import __version__
from capsule_nets.label.datastore import Studies
from capsule_nets.label.tasks import FineTune, MostUncertain, Segment
from capsule_nets.label.versions import Versions


class CapsuleApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict) -> None:
        names = json.loads(conf["labels"])
        self.model, self.versions = (
            conf["name"],
            Versions(Path(conf["model"]), Path(conf["output"]), conf["device"], names),
        )
        about = "capsule-nets", "For research, not diagnosis.", __version__
        super().__init__(conf["output"], studies, conf, *about, labels=list(self.versions.labels.values())[1:])

    def init_datastore(self) -> Studies:
        endings, reloads = settings.MONAI_LABEL_DATASTORE_FILE_EXT, settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD
        return Studies(self.studies, self.versions, extensions=endings, auto_reload=reloads)

    def init_infers(self) -> dict:
        return {self.model: Segment(self.versions, int(self.conf["dimension"]))}

    def init_trainers(self) -> dict:
        return {self.model: FineTune(self.versions)}

    def init_strategies(self) -> dict:
        return {"uncertainty": MostUncertain(self.versions), "random": Random()}
