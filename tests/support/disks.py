"""Small real file systems in image files, for tests of full disks and of power loss."""

import contextlib
import os
import subprocess

import pytest

from tests.support.command import find


def _run(program, *args):
    return subprocess.run([find(program), *map(str, args)], capture_output=True, check=False)


def make_image(image, megabytes, inodes=2000):
    if os.geteuid() or not (find("mkfs.ext4") and find("mount")):
        pytest.skip("a file system of its own needs root and mkfs.ext4")
    with image.open("wb") as file:
        file.truncate(megabytes << 20)
    _run("mkfs.ext4", "-q", "-m", 0, "-b", 4096, "-N", inodes, image).check_returncode()
    return image


@contextlib.contextmanager
def mounted(image, options="loop,commit=600"):
    folder = image.with_suffix(".mount")
    folder.mkdir(exist_ok=True)
    # With so late a commit, only what a program flushes reaches the image.
    if _run("mount", "-o", options, image, folder).returncode:
        pytest.skip("this machine does not let a test mount an image")
    try:
        yield folder
    finally:
        _run("umount", "--lazy", folder)
