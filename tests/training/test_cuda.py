"""What only a card can show. With one, every other test of the bundles runs on it too."""

import pytest
import torch
from helpers import BUNDLES, metrics_of, run, voxels_of

from capsule_nets.training.fitting import Fitting

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bundle", ["ucaps_3d", "segcaps_2d", "segcaps_3d", "unet_3d"])
def test_a_step_never_waits_for_the_card(data, tmp_path, monkeypatch, bundle):
    after_step = Fitting.after_step

    def watched(self, *arguments):
        after_step(self, *arguments)
        # A run of 1,000 steps logs every tenth.
        torch.cuda.set_sync_debug_mode("error" if 11 <= self.progress.step < 18 else "default")
        if self.progress.step == 18:
            raise KeyboardInterrupt

    monkeypatch.setattr(Fitting, "after_step", watched)
    flip = {"_target_": "RandFlipd", "keys": ["image", "label"], "prob": 0.5}
    try:
        with pytest.raises(SystemExit, match="130"):
            run(
                bundle, "train", dataset_dir=data, output_dir=tmp_path, max_steps=1000, augmentation=flip, augment=False
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("bundle", sorted(path.parent.name for path in BUNDLES.glob("*/configs")))
def test_resuming_and_moving_between_cuda_and_the_cpu(data, tmp_path, monkeypatch, caplog, bundle):
    after_step = Fitting.after_step

    def interrupted(self, *arguments):
        after_step(self, *arguments)
        if self.progress.step in (10, 12):
            raise KeyboardInterrupt

    monkeypatch.setattr(Fitting, "after_step", interrupted)
    settings = {"dataset_dir": data, "output_dir": tmp_path, "max_steps": 19, "precision": "fp32"}
    settings |= {"pretrain_steps": 5} if bundle == "ss_3dcapsnet" else {}
    for device in ("cuda", "cpu"):
        with pytest.raises(SystemExit, match="130"):
            run(bundle, "train", device=device, **settings)
    run(bundle, "train", **settings)
    assert "at step 10 of 19" in caplog.text and "at step 12 of 19" in caplog.text
    assert metrics_of(tmp_path)["run"]["hardware"].startswith(torch.cuda.get_device_name())
    maps = []
    for device in ("cuda", "cpu"):
        options = {"output_dir": tmp_path / device, "device": device, "precision": "fp32", "probabilities": True}
        run(bundle, "inference", bundle_root=tmp_path, dataset_dir=data / "imagesTr/case_0.nii.gz", **options)
        maps.append(voxels_of(tmp_path / device / "case_0_prob.nii.gz"))
    assert maps[0] == pytest.approx(maps[1], abs=1e-3)
