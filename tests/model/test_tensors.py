import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from rvit_deploy.errors import ExportError
from rvit_deploy.model.tensors import read_tensors


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_a_cut_file_is_refused(tmp_path, save, share):
    save({"weight": torch.ones(1000)}, file := tmp_path / "cut")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(ExportError, match="cut is damaged"):
        read_tensors(file)


@pytest.mark.parametrize("content", [torch.ones(2), {"epoch": 1}, {"state_dict": []}])
def test_a_file_with_no_state_dict_is_refused(tmp_path, content):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(ExportError, match="holds no state_dict"):
        read_tensors(tmp_path / "other.pt")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.pt"):
        with pytest.raises(ExportError, match="Cannot read"):
            read_tensors(path)


def test_no_code_in_a_checkpoint_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": torch.ones(2), "args": Touch()}, tmp_path / "code.pt")
    with pytest.raises(ExportError, match="plain tensors"):
        read_tensors(tmp_path / "code.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_with_a_remedy_that_works(tmp_path):
    layer = torch.nn.Linear(2, 3)
    torch.jit.trace(layer, torch.ones(2)).save(file := tmp_path / "traced.pt")
    assert zipfile.is_zipfile(file)
    with pytest.raises(ExportError, match=r"TorchScript.*torch\.jit\.load"):
        read_tensors(file)
    torch.save(torch.jit.load(file, "cpu").state_dict(), tmp_path / "plain.pt")
    assert torch.equal(read_tensors(tmp_path / "plain.pt")["weight"], layer.weight)
