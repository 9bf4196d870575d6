"""Compiles rvit_deploy/assets/copy_state.cu to the PTX that ships beside it. It needs nvcc."""

import hashlib
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "rvit_deploy/assets/copy_state.cu"
# nvcc writes its own PTX version, which older drivers refuse. The kernel needs nothing newer than CUDA 9.
HEADER = ".version 6.0\n.target sm_60\n"


def main() -> None:
    command = ["nvcc", "--ptx", "--gpu-architecture=compute_75", "-o", "/dev/stdout", str(SOURCE)]
    ptx = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()
    origin = f"// Made by scripts/make_ptx.py from {SOURCE.name}, SHA-256 {digest}\n"
    SOURCE.with_suffix(".ptx").write_text(origin + HEADER + ptx[ptx.index(".address_size") :].rstrip() + "\n")


if __name__ == "__main__":
    main()
