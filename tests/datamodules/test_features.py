import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import timm
import torch
from safetensors.torch import save_file

from datamodules import FeatureBags, Table, Tiling, TimmEncoder, UserError
from datamodules.features import extraction
from datamodules.synthetic.painting import write_pyramid
from tests.helpers import PINK, canvas, slide

CPU = torch.device("cpu")


def bags(folder, name="test_resnet", patch_size=32, mpp=0.5, precision=None, **options):
    options = {"encoders": [TimmEncoder(name, "random")], "store": str(folder / "store")} | options
    return FeatureBags(Tiling(patch_size, mpp), **options).feature_source(precision)


def prepared(data, root, count=2):
    slides, *_ = data.identify(Table(str(root)).read().slides[:count])
    assert data.prepare(slides, CPU) == {}
    return slides


@pytest.mark.parametrize(("name", "resized"), [("test_resnet", None), ("test_vit", 160)])
def test_features_equal_timm_on_plainly_read_pixels(painted, tmp_path, name, resized):
    data = bags(tmp_path, name, batch_size=7, workers=2, precision=32)
    (first, _) = prepared(data, painted)
    bag, image = data.read(first), torch.from_numpy(tifffile.imread(first.path)).permute(2, 0, 1) / 255
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0).eval()
    patches = torch.stack([image[:, y : y + 32, x : x + 32] for x, y in bag.coords])
    patches = torch.nn.functional.interpolate(patches, resized or 32, mode="bilinear")
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(bag.features, model((patches - mean) / std), atol=1e-4, rtol=1e-4)


def test_the_store_is_keyed_by_content_and_settings(cohort, tmp_path):
    slides = prepared(bags(tmp_path), cohort)
    assert bags(tmp_path).unprepared(slides) == []
    for other in (bags(tmp_path, "test_vit"), bags(tmp_path, patch_size=64), bags(tmp_path, mpp=1.0)):
        assert other.unprepared(slides) == slides
    assert bags(tmp_path).unprepared([replace(slides[0], mpp=0.25)])
    os.replace(slides[0].path, cohort / "slides" / "renamed.tif")
    shutil.copy(cohort / "slides" / "slide_009.tif", slides[1].path)
    now, *_ = bags(tmp_path).identify([slide("renamed", path=cohort / "slides" / "renamed.tif"), slides[1]])
    assert bags(tmp_path).unprepared(now) == now[1:]


@pytest.mark.parametrize("seed", range(4))
def test_after_any_history_a_store_answers_as_an_empty_one(painted, tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "a.tif"
    for step in range(8):
        source = painted / "slides" / f"slide_00{rng.integers(3)}.tif"
        # All versions have one name, size and date.
        path.write_bytes(source.read_bytes().ljust(200_000, b"\0"))
        os.utime(path, (0, 0))
        settings = {"patch_size": int(rng.choice([64, 96])), "mpp": rng.choice([0.5, 1.0]).item()}
        given, answers = slide("a", path=path, mpp=[None, 0.6][rng.integers(2)]), []
        for data in (bags(tmp_path, **settings), bags(tmp_path / str(step), **settings)):
            slides, *_ = data.identify([given])
            data.prepare(slides, CPU)
            answers.append(((bag := data.read(slides[0])).features, bag.coords))
        torch.testing.assert_close(*answers, rtol=0, atol=0)


def test_several_extractions_fill_one_store_and_repeat_no_slide(painted, tmp_path, monkeypatch):
    passes, read_patches = [], extraction.read_patches
    alone = bags(tmp_path / "alone")
    slides = prepared(alone, painted, 12)
    monkeypatch.setattr(extraction, "read_patches", lambda *given: passes.append(given[0].path) or read_patches(*given))
    encoder = TimmEncoder("test_resnet", "random")
    compute = encoder.load(CPU)
    encoder.load = lambda device, job: compute
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: prepared(bags(tmp_path, encoders=[encoder]), painted, 12), range(3)))
    assert sorted(passes) == [each.path for each in slides]
    assert all(torch.equal(bags(tmp_path).read(each).features, alone.read(each).features) for each in slides)


def test_a_feature_that_is_not_finite_or_a_damaged_file_is_named(painted, tmp_path):
    data = bags(tmp_path, encoders=[TimmEncoder("test_resnet", "random", std=(0, 0, 0))])
    with pytest.raises(UserError, match="not finite on slide_000"):
        prepared(data, painted, 1)
    (first,) = prepared(data := bags(tmp_path), painted, 1)
    data.files(first)[1].write_bytes(b"")
    with pytest.raises(UserError, match=r"test_resnet.*\.npy is damaged"):
        data.read(first)


def test_changed_weights_are_not_stale_and_wrong_ones_are_refused(painted, tmp_path):
    def with_weights(name):
        if name:
            save_file(timm.create_model(name).state_dict(), tmp_path / "w.safetensors")
        return bags(tmp_path, encoders=[TimmEncoder("test_resnet", str(tmp_path / "w.safetensors"))])

    slides = prepared(with_weights("test_resnet"), painted)
    assert with_weights(None).unprepared(slides) == []
    assert with_weights("test_resnet").unprepared(slides) == slides
    with pytest.raises(UserError, match=r"w\.safetensors does not hold"):
        with_weights("test_vit").prepare(slides, CPU)


def test_one_pass_serves_concatenated_encoders(painted, tmp_path, monkeypatch):
    passes, read_patches = [], extraction.read_patches
    monkeypatch.setattr(extraction, "read_patches", lambda *arguments: passes.append(1) or read_patches(*arguments))
    both = bags(tmp_path, encoders=[TimmEncoder(name, "random") for name in ("test_resnet", "test_vit")])
    (first,) = prepared(both, painted, 1)
    parts = [bags(tmp_path, name).read(first).features for name in ("test_resnet", "test_vit")]
    assert passes == [1] and torch.equal(both.read(first).features, torch.cat(parts, 1))


def test_an_interrupted_slide_leaves_nothing_that_counts(painted, tmp_path, monkeypatch):
    def failing(*arguments):
        yield next(read_patches(*arguments))
        raise OSError(5, "the share dropped")

    data, read_patches = bags(tmp_path, batch_size=8), extraction.read_patches
    slides, *_ = data.identify(Table(str(painted)).read().slides[:1])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="share dropped"):
        patch.setattr(extraction, "read_patches", failing)
        data.prepare(slides, CPU)
    assert data.unprepared(slides) == slides
    (left_by_a_kill := data.entry(slides[0]).folder / ".partial-0.npy").touch()
    assert data.prepare(slides, CPU) == {} and not left_by_a_kill.exists()
    assert len(data.read(slides[0]).features) == data.size(slides[0])


@pytest.mark.parametrize("stated", [None, 0.005, 0.027, 1000])
def test_a_missing_or_absurd_mpp_is_never_guessed(tmp_path, stated):
    write_pyramid(tmp_path / "odd.tif", canvas(256, (PINK, 0, 0, 128, 128)), stated)
    odd = slide("odd", path=tmp_path / "odd.tif")
    with pytest.raises(UserError, match=r"odd \(states .*`mpp` column"):
        bags(tmp_path).identify([odd])
    assert bags(tmp_path).identify([replace(odd, mpp=0.25)])[0][0].mpp == 0.25
    assert bags(tmp_path, mpp=None).identify([odd])[0][0].mpp is None


def test_stored_features_serve_without_slides_but_never_by_name_alone(cohort, tmp_path):
    (tmp_path / "home").mkdir()
    slides = prepared(bags(tmp_path / "home"), shutil.move(cohort, tmp_path / "home"))
    moved = shutil.move(tmp_path / "home", tmp_path / "away")
    shutil.rmtree(moved / "cohort" / "slides")
    absent = Table(str(moved / "cohort")).read().slides[:2]
    assert [s.fingerprint for s in bags(moved).identify(absent)[0]] == [s.fingerprint for s in slides]
    assert bags(moved).identify([replace(absent[0], folders=(tmp_path / "other",))])[0] == []


def test_standardisation_sees_the_training_patches_only(painted, tmp_path):
    encoders, cohort = [TimmEncoder("test_resnet", "random")], Table(str(painted))
    data = FeatureBags(Tiling(32), encoders, store=str(tmp_path), cohort=cohort, cache_gb=0).bags
    features = np.concatenate([data.source.read(s).features for s in data.fold.train], dtype=float)
    np.testing.assert_allclose(data.feature_statistics(), [features.mean(0), features.std(0)], rtol=1e-4, atol=1e-6)


def test_an_unknown_encoder_gets_suggestions():
    with pytest.raises(UserError, match=r"resnet18\.tv_in1k"):
        TimmEncoder("resnet18.tv_in1").network()
