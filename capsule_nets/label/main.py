"""The app. MONAI Label finds it by this file's name, in the server and in each training process."""

from pathlib import Path

from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.random import Random

from capsule_nets import __version__
from capsule_nets.label.tasks import FineTune, MostUncertain, Segment
from capsule_nets.label.versions import Versions


class CapsuleApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict) -> None:
        self.model, self.versions = conf["name"], Versions(Path(conf["model"]), Path(conf["output"]), conf["device"])
        super().__init__(conf["output"], studies, conf, "capsule-nets", "For research, not diagnosis.", __version__)

    def init_infers(self) -> dict:
        return {self.model: Segment(self.versions)}

    def init_trainers(self) -> dict:
        return {self.model: FineTune(self.versions)}

    def init_strategies(self) -> dict:
        return {"uncertainty": MostUncertain(self.versions), "random": Random()}
