"""The `distill` workflow: from videos to a trained tokenizer's checkpoint."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rvit_deploy.backends import NoGpuError, find_gpu
from rvit_deploy.backends.torch.executor import check_torch
from rvit_deploy.batch import Found
from rvit_deploy.distillation.batches import Batches
from rvit_deploy.distillation.corpus import gather
from rvit_deploy.distillation.recipe import Progress, Recipe
from rvit_deploy.distillation.report import TrainingReport, compare, training_cosine
from rvit_deploy.distillation.store import Store
from rvit_deploy.distillation.trainer import Trainer, check_same_run, read_state
from rvit_deploy.errors import BackendError, ExportError, OptionError, OutputError, RvitError
from rvit_deploy.model import distilled
from rvit_deploy.model.backbone import Backbone
from rvit_deploy.model.tensors import read_content
from rvit_deploy.utils import check_writable, logger


def check_output(path: Path) -> None:
    """Refuse to overwrite anything but an earlier tokenizer: `-o` could name a video or model weights."""
    check_writable(path.parent)
    try:
        if not path.exists() or (
            path.is_file() and (not path.stat().st_size or distilled.is_distilled(read_content(path)))
        ):
            return
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}.") from error
    except ExportError:
        pass
    raise OutputError(f"{path} exists, and is not a file that distill wrote. Give another name with -o.")


def distill(
    teacher: Backbone,
    videos: Sequence[Found],
    output: Path,
    recipe: Recipe,
    *,
    captions: Mapping[Found, list[str]] | None = None,
    work_folder: Path | None = None,
    restart: bool = False,
    device: torch.device | None = None,
    threads: int,
    progress: Progress = lambda phase, done, total: None,
) -> TrainingReport:
    """Train a tokenizer and save it to `output`.

    `teacher` has no tokenizer, and is moved to `device`. A named `work_folder` keeps its features.
    """
    config, device = teacher.vision.config, device or torch.device("cpu")
    recipe = replace(recipe, fit=recipe.fit or teacher.blueprint.default_fit)
    reduction = recipe.reduction.settle(grid=config.grid, patch_size=config.patch_size)
    drop = reduction.settle_drop(recipe.drop)
    if recipe.loss == "ce" and not teacher.text:
        raise OptionError(f"--loss ce needs a text tower, and {teacher.source} has none. Use --loss mse.")
    settings = asdict(recipe) | asdict(reduction) | {"reduction": reduction.kind, "drop": drop}
    del settings["kind"]
    folder = work_folder or output.with_name(f"{output.name}.work")
    if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(output)):
        raise OptionError(f"--work-folder {folder} would take the place of -o {output}. Rename one.")
    state_path = folder / f"{output.name}.state"
    state = None if restart else read_state(state_path)
    run = {"backbone": teacher.fingerprint} | settings
    check_same_run(state, run, state_path)

    student = distilled.with_tokenizer(
        teacher, reduction, distilled.untrained_weights(teacher, reduction, recipe.seed)
    )
    with training_on(device, threads):
        for tower in (teacher.vision, student.vision, *([teacher.text] if captions and teacher.text else [])):
            tower.to(device)
        store = Store(folder, teacher, threads)
        corpus = gather(videos, captions, store, recipe, progress)
        run["videos"] = corpus.training.digest()
        check_same_run(state, run, state_path)

        batches = Batches(corpus.training, store, recipe, student.vision, config.kept_patches(drop))
        untrained = training_cosine(student.vision, batches)
        trainer = Trainer(student, batches, recipe, state_path, run)
        if state:
            trainer.resume(state)
        trainer.train(progress)
        trained = training_cosine(student.vision, batches)
        if not math.isfinite(trained):  # no loss follows the last step
            raise RvitError(
                "The last step made the tokenizer give NaN. Lower --learning-rate, and pass --restart."
            )
        report = TrainingReport(
            training_videos=len(corpus.training.videos),
            training_clips=len(corpus.training),
            steps=trainer.steps,
            untrained=untrained,
            trained=trained,
            held_out=(
                compare(student.vision, teacher.vision, drop, corpus.held_out, store, progress)
                if corpus.held_out
                else None
            ),
            unreadable=corpus.unreadable,
        )
    distilled.save_distilled(output, student, drop, {"settings": settings, "report": asdict(report)})
    state_path.unlink(missing_ok=True)
    if work_folder is None:
        store.remove()
    return report


def choose_device(backend: str, index: int | None) -> torch.device:
    """The device to train on. As in encoding, `auto` fails if a GPU is present but unusable."""
    if backend == "cpu":
        if index is not None:
            raise OptionError("--device names a GPU, and --backend cpu uses none.")
        return torch.device("cpu")
    try:
        gpu = find_gpu(index or 0)
    except NoGpuError as error:
        if backend != "auto" or index is not None:
            raise
        logger.info("Training on the CPU. %s", error)
        return torch.device("cpu")
    try:
        check_torch(gpu)
    except BackendError as error:
        raise BackendError(f"{error}\nTo train without the GPU, pass --backend cpu.") from error
    logger.info("Training on GPU %d.", index or 0)
    return torch.device("cuda", index or 0)


@contextmanager
def training_on(device: torch.device, threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        # The backward passes of CUDA's fused attention add in no fixed order, so no run would repeat.
        with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        raise BackendError(
            f"{device} ran out of memory. Free some and run this again, or pass --backend cpu."
        ) from error
    finally:
        torch.set_num_threads(before)
