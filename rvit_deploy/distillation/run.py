"""The `distill` workflow: from videos to a trained tokenizer's checkpoint."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rvit_deploy.backends import NoGpuError, find_gpu
from rvit_deploy.backends.torch.executor import check_torch
from rvit_deploy.distillation.batches import Batches
from rvit_deploy.distillation.corpus import find_videos, gather, pair_captions
from rvit_deploy.distillation.recipe import Recipe
from rvit_deploy.distillation.report import TrainingReport, compare, training_cosine
from rvit_deploy.distillation.store import Store, digest
from rvit_deploy.distillation.trainer import DIVERGED, check_same_run, read_state, train
from rvit_deploy.errors import BackendError, ExportError, OptionError, OutputError, RvitError, mention
from rvit_deploy.model.distilled import is_distilled, save_distilled, with_tokenizer
from rvit_deploy.model.load import load_backbone
from rvit_deploy.model.tensors import read_content
from rvit_deploy.utils import check_threads, check_writable, logger

_ON_CPU = mention("backend", "cpu")


def _check_output(path: Path) -> None:
    """Refuse to overwrite anything but an earlier tokenizer: the path could be a video's, or a model's."""
    check_writable(path.parent)
    try:
        is_free = not path.exists() or (path.is_file() and not path.stat().st_size)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}.") from error
    with suppress(ExportError):
        if is_free or (path.is_file() and is_distilled(read_content(path))):
            return
    raise OutputError(f"{path} exists, and is not a file that distill wrote. Change {mention('output')}.")


def distill(
    sources: Iterable[str],
    backbone: str,
    output: Path,
    recipe: Recipe,
    *,
    captions: Mapping[str, list[str]] | None = None,
    work_folder: Path | None = None,
    restart: bool = False,
    backend: str = "auto",
    device: int | None = None,
    threads: int | None = None,
) -> TrainingReport:
    """Train a tokenizer on these videos and folders, and save it. A named `work_folder` is kept."""
    videos = find_videos(sources, recipe)
    texts = None if captions is None else pair_captions(videos, captions)
    _check_output(output)
    folder = work_folder or output.with_name(f"{output.name}.work")
    if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(output)):
        raise OptionError(f"{mention('work_folder')} {folder} would take the place of {output}. Rename one.")
    chosen, threads = _choose_device(backend, device), check_threads(threads)
    teacher = load_backbone(backbone, p_encoder="cached")
    if recipe["loss"] == "ce" and not teacher.text:
        raise OptionError(f"{mention('loss', 'ce')} needs a text tower, and {teacher.source} has none.")
    reduction = teacher.vision.config.choose_reduction(recipe)
    drop = reduction.settle_drop(recipe["drop"])
    recipe = recipe | {"fit": recipe["fit"] or teacher.blueprint.default_fit}
    settings = {**recipe, **asdict(reduction), "drop": drop}
    settings["reduction"] = settings.pop("kind")
    run = {"backbone": teacher.fingerprint} | settings
    state_path = folder / f"{output.name}.state"
    state = read_state(state_path) if state_path.exists() and not restart else None
    check_same_run(state, run, state_path)

    student = with_tokenizer(teacher, reduction, recipe["seed"])
    with _training_on(chosen, threads):
        for tower in (teacher.vision, student.vision, *([teacher.text] if texts and teacher.text else [])):
            tower.to(chosen)
        store = Store(folder, teacher, threads)
        training, held_out, unreadable = gather(videos, texts, store, recipe)
        run["videos"] = digest([(v.file.name, v.clips, v.captions and v.captions.name) for v in training])
        check_same_run(state, run, state_path)

        batches = Batches(training, recipe, student.vision, teacher.vision.config.kept_patches(drop))
        untrained = training_cosine(student.vision, batches)
        train(student, batches, recipe, state or {"run": run, "step": 0, "epoch_loss": 0.0}, state_path)
        trained = training_cosine(student.vision, batches)
        if not math.isfinite(trained):  # no loss follows the last step
            raise RvitError("The last step made the tokenizer give NaN.", DIVERGED)
        comparison = compare(student.vision, teacher.vision, drop, held_out) if held_out else None
    report = TrainingReport(
        training_videos=len(training),
        training_clips=len(batches.clips),
        steps=batches.steps,
        untrained=untrained,
        trained=trained,
        held_out=comparison,
        unreadable=unreadable,
    )
    save_distilled(output, student, drop, {"settings": settings, "report": asdict(report)})
    state_path.unlink(missing_ok=True)
    if work_folder is None:
        store.remove()
    return report


def _choose_device(backend: str, index: int | None) -> torch.device:
    """The device to train on. As in encoding, `auto` fails if a GPU is present but unusable."""
    if backend == "cpu":
        if index is not None:
            raise OptionError(f"{mention('device')} names a GPU, and {_ON_CPU} uses none.")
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
        raise BackendError(f"{error}\nTo train without the GPU, pass {_ON_CPU}.") from error
    logger.info("Training on GPU %d.", index or 0)
    return torch.device("cuda", index or 0)


@contextmanager
def _training_on(device: torch.device, threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        # The backward passes of CUDA's fused attention add in no fixed order, so no run would repeat.
        with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext():
            yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise BackendError(
            f"{device} ran out of memory. Free some and run again, or pass {_ON_CPU}."
        ) from error
    finally:
        torch.set_num_threads(before)
