"""Builds a bundle's TensorRT plans. It takes the flags of `rvit-deploy build`.

python export/build_engines.py --bundle engines/l14
"""

from rvit_deploy.cli import loading, run

with loading():
    from rvit_deploy.cli.commands.build import command

if __name__ == "__main__":
    run(command)
