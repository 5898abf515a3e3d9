"""Runs the `nearlight` that lies beside the library under test."""

import os
import subprocess

from nearlight._library import library_path

COMMAND = library_path().parent.parent / "bin" / "nearlight"


def run_command(*arguments, gpus=True, env=os.environ, **options):
    environment = env | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False, **options)
