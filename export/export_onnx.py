"""Exports a bundle of ONNX graphs. It takes the flags of `rvit-deploy export`.

python export/export_onnx.py --backbone L/14
"""

from rvit_deploy.cli import loading, run

with loading():
    from rvit_deploy.cli.commands.export import command

if __name__ == "__main__":
    run(command)
