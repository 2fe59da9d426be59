"""Tuning records: what they change, which calls they reach, and how they survive."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.runtime import records, settings, targets
from tests.plans import step_of
from tests.processes import forget_kernels

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tuning_v1"
SIZE, CHOICES = 100_000, {"run": 512}
X = np.arange(SIZE, dtype=np.int16)
pytestmark = pytest.mark.usefixtures("own_home")


@pytest.fixture
def record():
    digest = records.digest(step_of(ac.greater, X, X).signature)
    return records.Record(digest, targets.host().name, SIZE, CHOICES, "greater", 2.0, 1.0)


def choices_built_for(compiles, x):
    compiles.clear()
    forget_kernels()
    shutil.rmtree(settings.cache_folder(), ignore_errors=True)
    assert np.array_equal(ac.greater(x, x[::-1].copy()), x > x[::-1])
    return [dict(choices) for _, _, choices in compiles]


def test_a_record_reaches_nearby_sizes_of_its_layout_and_hardware(record, compiles):
    records.store(record)
    assert choices_built_for(compiles, X[:40_000]) == [CHOICES]
    assert choices_built_for(compiles, X[:1000]) == [{}]
    assert choices_built_for(compiles, X[::2]) == [{}]
    assert (
        records.choices_for(step_of(ac.greater, X, X).signature, targets.named("sm_90"), SIZE) == {}
    )


def test_a_record_changes_compiled_code_and_exports(record, tmp_path):
    spec = ac.Spec((SIZE,), "int16")
    before = ac.compile(ac.greater, spec, spec)
    records.store(record)
    after = ac.compile(ac.greater, spec, spec)
    assert (before.is_tuned, after.is_tuned) == (False, True)
    assert ("T.int64(512)" in before.source(), "T.int64(512)" in after.source()) == (False, True)
    libraries = [
        next(k.export(tmp_path / str(k.is_tuned)).glob("*.so")).read_bytes()
        for k in (before, after)
    ]
    assert libraries[0] != libraries[1]


def test_a_copied_record_serves_a_new_process_and_survives_a_cleared_cache(record, tmp_path):
    records.store(record)
    assert main(["cache", "clear"]) == 0
    shutil.copytree(settings.tuning_folder(), tmp_path / "other" / "tuning")
    command = [sys.executable, "-m", "akg_compare", "show", "greater", "int16:90000", "int16:90000"]
    environment = {**os.environ, "AKG_COMPARE_HOME": str(tmp_path / "other")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "tuned schedule" in done.stdout.splitlines()[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace("512", '"512"'),
        lambda text: text.replace(str(SIZE), "0"),
    ],
)
def test_a_damaged_record_is_skipped_with_a_warning_and_kept(record, damage):
    path, signature = records.store(record), step_of(ac.greater, X, X).signature
    path.write_text(spoilt := damage(path.read_text()))
    with pytest.warns(RuntimeWarning, match=path.name):
        assert records.choices_for(signature, targets.host(), SIZE) == {}
    records.store(record)
    assert path.read_text() == spoilt
    assert records.choices_for(signature, targets.host(), SIZE) == CHOICES


def test_a_record_saved_by_a_windows_editor_still_counts(record):
    path = records.store(record)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert records.read(path) == record


def test_a_choice_that_is_not_on_offer_falls_back_to_the_default(record, compiles):
    records.store(record._replace(choices={"run": 0, "unknown": 3}))
    assert choices_built_for(compiles, X) == [{"run": 0, "unknown": 3}]


def test_concurrent_and_interrupted_writers_leave_whole_records(record, monkeypatch):
    def write_and_read(run):
        return records.read(records.store(record._replace(choices={"run": run}))).choices["run"]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, [512, 1024] * 50)) <= {512, 1024}
    (path,) = settings.tuning_folder().iterdir()
    before = path.read_text()

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        records.store(record._replace(choices={"run": 2048}))
    assert [each.read_text() for each in settings.tuning_folder().iterdir()] == [before]


def test_a_version_1_record_still_finds_its_kernel():
    shutil.copytree(FIXTURES, settings.tuning_folder())
    (stored,) = (json.loads(path.read_text()) for path in FIXTURES.iterdir())
    matrix = np.zeros((4096, 4096), np.float32)
    signature = step_of(ac.less_equal, matrix, matrix[0]).signature
    assert (
        records.choices_for(signature, targets.named("x86-64-v3"), matrix.size) == stored["choices"]
    )
