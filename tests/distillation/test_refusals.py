import shutil

import pytest
import torch

from tests.model import originals


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss ce", "--captions go together"),
        ("--captions x.csv", "--captions go together"),
        ("--lora-rank 4", "is for the reduction `resize`"),
        ("--reduction merge --drop 0.5", "--drop has no use"),
        ("--drop nan", "cannot be nan"),
        ("--train-interleave 0", "cannot be 0"),
        ("--learning-rate nan", "cannot be nan"),
        ("--learning-rate 5e4", "less than or equal to 1"),
        ("--reduction resize --lora-rank 10000000000", "Give at most 192"),
        ("--loss ce --batch-size 1", "--batch-size cannot be 1"),
        ("--fps 0", "fps cannot be 0"),
        ("--hold-out 5", "leaves none to train on"),
        ("--device 0", "--backend cpu uses none"),
        ("-", "is not a file"),
    ],
)
def test_a_wrong_call_leaves_nothing(distill, tmp_path, flags, message):
    result = distill(*flags.split())
    assert (result.code, message in result.err) == (2, True), result.err
    assert not list(tmp_path.iterdir())


def test_captions_that_cannot_teach(distill, captions, tmp_path):
    for rows, message in (("z,a cat\n", "No caption belongs"), ("a,a cat\nb,A cat\n", "share one caption")):
        captions.write_text(f"video,caption\n{rows}")
        result = distill("--loss", "ce", "--captions", captions, "--hold-out", 0)
        assert (result.code, message in result.err) == (1, True)
    assert "no caption are not trained on: 3, such as c.mp4" in result.err
    no_text = originals.transformers_folder(tmp_path / "dino", originals.transformers_model("Dinov2Model"))
    result = distill("--loss", "ce", "--captions", captions, "--backbone", no_text)
    assert (result.code, "--loss ce needs a text tower" in result.err) == (2, True)


def test_a_bad_video_is_reported_and_a_repeated_one_counts_once(distill, videos, tmp_path):
    source = shutil.copytree(videos, tmp_path / "videos")
    (source / "broken.mp4").write_bytes(b"no video")
    (source / "link.mp4").symlink_to(source / "a.mp4")
    result = distill(source=source)
    assert (result.code, "broken.mp4" in result.err, "8 clips of 4" in result.out) == (1, True, True)
    assert (tmp_path / "out.pt").exists()
    assert "too short for one clip" in (result := distill("--train-interleave", 10, output="long.pt")).err
    assert (result.code, (tmp_path / "long.pt").exists()) == (1, False)


def test_the_error_says_where_the_videos_went(distill, videos, captions, tmp_path):
    (source := tmp_path / "videos").mkdir()
    shutil.copy(videos / "a.mp4", source)
    (source / "broken.mp4").write_bytes(b"no video")
    assert "1 held out, 1 unreadable. Give more videos, or a lower --hold-out." in distill(source=source).err
    captions.write_text("video,caption\nbroken,a cat\n")
    result = distill("--loss", "ce", "--captions", captions, "--hold-out", 0, source=source)
    assert "1 unreadable, 1 without a caption. Give more videos." in result.err


@pytest.mark.parametrize("folder", ["out.pt", "out.pt/work"])
def test_a_work_folder_in_the_files_place_is_refused_before_training(distill, tmp_path, folder):
    assert distill("--work-folder", tmp_path / folder).code == 2
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_that_gives_nan_is_not_written(distill, tmp_path, monkeypatch):
    def diverge(student, *_):
        student.vision.residual_tokenizer[0].weight.mul_(1e38)

    monkeypatch.setattr("rvit_deploy.distillation.run.train", diverge)
    result = distill()
    assert (result.code, "NaN" in result.err, (tmp_path / "out.pt").exists()) == (1, True, False)


def test_another_file_is_not_overwritten(distill, model, tmp_path):
    torch.save(model[0].state_dict(), tmp_path / "weights.pt")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "folder").mkdir()
    for name in ("weights.pt", "notes.txt", "folder"):
        assert "is not a file that distill wrote" in distill(output=name).err
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_export_refuses_a_tokenizer_that_does_not_fit(distill, cli, model, tmp_path):
    assert distill("--reduction", "merge", "--hold-out", 0, "--epochs", 1).code == 0
    path = tmp_path / "out.pt"
    content, data = torch.load(path, weights_only=True), path.read_bytes()

    def refusal(*flags, backbone=model[1]):
        result = cli("export", "--backbone", backbone, "--checkpoint", path, "-o", tmp_path / "b", *flags)
        assert result.code
        assert not (tmp_path / "b").exists()
        return result.err

    other = originals.open_clip_folder(tmp_path / "other", originals.open_clip_model(seed=1))
    assert f"was distilled for {model[1]}" in refusal(backbone=other)
    for flags in ("--reduction drop", "--reduction resize", "--reduction merge --merge-tokens 2"):
        assert "was distilled for `merge` of 13 tokens a layer" in refusal(*flags.split())
    assert "does not use" in refusal("--p-encoder", "cached")
    assert "--drop has no use" in refusal("--drop", 0.5)

    bias = content["state_dict"]["residual_tokenizer.0.bias"]
    path.write_bytes(data.replace(bias.numpy().tobytes(), (-bias).numpy().tobytes()))
    assert "does not match its checksums" in refusal()
    for change, message in (
        ({"format_version": 2}, "Upgrade rvit-deploy"),
        ({"reduction": {"kind": "resize"}}, "is damaged"),
        ({"state_dict": {"residual_tokenizer.0.bias": bias}}, "is damaged"),
    ):
        torch.save(content | change, path)
        assert message in refusal()
