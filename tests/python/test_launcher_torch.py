"""The launcher around real PyTorch: its helper processes, and a capsule whose folder is cleaned."""

from __future__ import annotations

import os
import sys

import pytest

from launcher_support import Project
from whynan import _core


def test_of_all_processes_only_the_one_that_trains_unwatched_is_named(tmp_path):
    project = Project(tmp_path)
    project.write("""
        import os, subprocess, sys, torch
        if __name__ == "__main__":
            os.environ["PYTHONPATH"] = "."  # So whynan's start-up code misses every child.
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            model = torch.nn.Linear(4, 1)
            for batch in torch.utils.data.DataLoader(torch.ones(2, 4), **options):
                model(batch).sum().backward()
            subprocess.run([sys.executable, "stage.py"], check=True)
    """)
    project.write("import torch; torch.nn.Linear(4, 1)(torch.ones(4)).backward()", "stage.py")
    done = project.watched("train.py")
    assert (done.status, done.report["script_exit"], done.steps) == (2, 0, 2)
    (skipped,) = done.report["skipped"]
    assert skipped["what"] == f"`{os.path.basename(sys.executable)} stage.py`"


def test_the_capsule_outlives_a_temporary_folder_that_is_cleaned_again_and_again(tmp_path):
    project = Project(tmp_path)
    project.write("""
        import os, shutil, torch
        from whynan._scratch import places_of
        shutil.rmtree(os.environ["TMPDIR"])
        try:
            (torch.nn.Linear(4, 1)(torch.ones(4)).abs() - 99).log().backward()
        finally:
            (place,) = filter(os.path.isdir, places_of(os.environ["WHYNAN_RUN_FOLDER"]))
            shutil.rmtree(place)
    """)
    (tmp_path / "scratch").mkdir()
    env = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    done = project.watched("--on-nan", "stop", "--capsule", "a.capsule", "train.py", env=env)
    assert (done.status, done.rules) == (1, ["domain/negative-argument"])
    assert "Traceback" not in done.err
    assert _core.Capsule.read(str(tmp_path / "a.capsule")).ops


@pytest.mark.slow
def test_the_compilers_own_processes_do_not_bar_healthy(tmp_path):
    project = Project(tmp_path)
    project.write("""
        import torch
        from torch._inductor.async_compile import AsyncCompile
        AsyncCompile.process_pool().submit(int).result()
        torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.GELU()))(
            torch.ones(4)
        ).backward()
    """)
    cache = str(tmp_path / "cache")
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    done = project.watched("train.py", env=env)
    assert (done.status, done.report["verdict"]) == (0, "healthy"), done.err
