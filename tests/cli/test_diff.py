"""`akg-compare diff`, and the frame that all subcommands share."""

import io
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare import progress
from akg_compare.cli import main
from akg_compare.verify.models import streaming

ONES = np.ones(4, np.float32)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main(words)
        out, err = capsys.readouterr()
        if status == 2:
            assert (out, err.count("\n")) == ("", 1)
            return status, err
        assert err == ""
        return status, out

    return run


@pytest.fixture
def rows(command):
    def run(*words):
        status, out = command("diff", *words, "--json")
        assert status != 2, out
        result = json.loads(out, parse_constant=pytest.fail)
        assert status == (0 if result["ok"] else 1)
        return {row["name"]: row for row in result["tensors"]}

    return run


@pytest.fixture
def models():
    actual = {"same": ONES, "close": ONES + 1e-6, "small": ONES + 1, "large": ONES + 8}
    actual |= {"nan": np.float32([1, 1, np.nan, np.inf]), "shape": ONES[:3], "new": ONES}
    save_file(actual, "a.safetensors")
    np.savez("b.npz", **{name.replace("new", "old"): ONES for name in actual})
    return "a.safetensors", "b.npz"


def test_json_has_a_row_for_every_name_worst_first(rows, models):
    result = rows(*models)
    assert [(name, row["status"]) for name, row in result.items()] == [
        ("shape", "shape"),
        ("nan", "different"),
        ("large", "different"),
        ("small", "different"),
        ("new", "only_actual"),
        ("old", "only_expected"),
        ("close", "close"),
        ("same", "same"),
    ]
    assert (result["shape"]["actual_shape"], result["shape"]["expected_shape"]) == ([3], [4])
    assert (result["nan"]["nan_mismatches"], result["nan"]["inf_mismatches"]) == (1, 1)
    assert result["large"]["max_abs_values"] == [9.0, 1.0]


def test_table(command, models):
    status, out = command("diff", *models)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 1
    assert lines[1] == "shape shape (3,) vs (4,) float32"
    assert lines[2] == "nan different 2 (50%, 1 NaN, 1 inf) 0 0 0 float32 (4,)"
    assert lines[4] == "small different 4 (100%) 0.0 1 1 8,388,608 (0,) float32 (4,)"
    assert lines[-1] == (
        "DIFFERENT: 8 tensors: 1 of another shape, 3 different, 1 only in actual, "
        "1 only in expected, 1 close, 1 same; "
        "required: every pair within rtol=1.3e-06, atol=1e-05 (by dtype)"
    )
    assert lines[10].startswith("large: 100% of the pairs are outside the tolerance; worst at (")


def test_a_narrow_terminal_loses_columns_not_digits(command, models, monkeypatch):
    monkeypatch.setenv("COLUMNS", "72")
    monkeypatch.setenv("TERM", "dumb")
    wide = command("diff", *models)[1].splitlines()[:9]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    narrow = command("diff", *models)[1].splitlines()[:9]
    assert max(map(len, narrow)) <= 72 < max(map(len, wide))
    assert narrow[0].endswith("max abs")
    assert all(whole.startswith(part) for part, whole in zip(narrow, wide, strict=True))


def test_a_long_table_keeps_every_failure_and_the_worst_passes(command):
    np.savez("a.npz", **{f"w{n}": ONES + n for n in range(40)})
    np.savez("b.npz", **{f"w{n}": ONES for n in range(40)})
    _, out = command("diff", "a.npz", "b.npz", "--atol", "19.5")
    assert [line.split()[0] for line in out.splitlines()[1:31]] == [
        f"w{n}" for n in range(39, 9, -1)
    ]
    assert "10 that pass are not listed" in out.splitlines()[31]
    assert command("diff", "a.npz", "b.npz", "--atol", "19.5", "--all")[1].count("(4,)\n") == 40


def test_tolerance_options(command, rows):
    np.save("a.npy", np.float32([3, np.nan, 1]))
    np.save("b.npy", np.float32([2, np.nan, 0]))
    assert rows("a.npy", "b.npy")["a"]["max_rel"] == "inf"
    for options, mismatches in [
        ((), 3),
        (("--equal-nan",), 2),
        (("--rtol", "0.5"), 2),
        (("--atol", "1"), 1),
    ]:
        assert rows("a.npy", "b.npy", *options)["a"]["mismatches"] == mismatches
    status, out = command("diff", "a.npy", "b.npy", "--atol", "1", "--equal-nan")
    assert (status, out.splitlines()[-1].split(";")[0]) == (0, "OK: 1 tensor: 1 close")


def save_as(form, stem, array):
    path = stem + {"fortran": ".npy", "big-endian": ".npy", "fortran.npz": ".npz"}.get(form, form)
    if form.startswith("fortran"):
        array = np.asfortranarray(array)
    if path.endswith(".npz"):
        np.savez_compressed(path, w=array)
    elif path.endswith(".npy"):
        np.save(path, array.astype(">f4") if form == "big-endian" else array)
    elif path.endswith(".safetensors"):
        save_file({"w": array}, path)
    else:
        torch = pytest.importorskip("torch")
        torch.save({"w": torch.from_numpy(array)}, path)
    return path


@pytest.mark.parametrize(
    "forms",
    [
        (".npy", ".safetensors"),
        (".npz", ".pt"),
        ("big-endian", ".npz"),
        ("fortran", "fortran.npz"),
        ("fortran", ".safetensors"),
        (".npz", "fortran.npz"),
    ],
    ids=" with ".join,
)
def test_figures_over_many_blocks_are_those_of_numpy(rows, monkeypatch, forms):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1024)
    expected = np.random.default_rng(0).integers(4, 9, (32, 64)).astype(np.float32)
    actual = expected + np.random.default_rng(1).integers(0, 3, expected.shape).astype(np.float32)
    # A tie whose first index is another in C order than in Fortran order.
    for index in (9, 60), (30, 2):
        actual[index], expected[index] = 20, 4

    (row,) = rows(save_as(forms[0], "a", actual), save_as(forms[1], "b", expected)).values()

    assert row["mismatches"] == np.count_nonzero(actual != expected)
    assert (row["shape"], row["size"]) == ([32, 64], 2048)
    assert (row["max_abs"], row["max_abs_index"]) == (16, [9, 60])
    assert (row["max_rel"], row["max_rel_index"]) == (4, [9, 60])


def test_bfloat16_copy_with_empty_and_0d_tensors(rows):
    model = {"w": np.float32([1.001, 2]), "empty": np.ones((0, 2), "f4"), "one": np.ones((), "f4")}
    save_file(model, "a.safetensors")
    save_file({k: v.astype(ml_dtypes.bfloat16) for k, v in model.items()}, "b.safetensors")
    result = rows("b.safetensors", "a.safetensors")
    assert {name: row["status"] for name, row in result.items()} == {
        "w": "close",
        "empty": "same",
        "one": "same",
    }
    assert result["w"]["max_abs"] == float(model["w"][0]) - 1


def test_data_that_must_be_copied_is_copied_a_block_at_a_time(rows, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1 << 20)
    size = 8 << 20
    np.save("a.npy", np.ones(size, ">f4"))
    entry = {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}
    header = json.dumps({"w": entry}).encode().ljust(101)
    data = np.ones(size, np.float32).tobytes()
    Path("b.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    rows("a.npy", "b.safetensors")  # compiles
    tracemalloc.start()
    result = rows("a.npy", "b.safetensors")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result["w"]["status"] == "same"
    assert peak < 8 << 20


def test_selecting_and_renaming(command, rows):
    labels = np.array([{}], object)
    np.savez("a.npz", **{"module.net.w1": ONES, "module.net.b1": ONES, "module.labels": labels})
    np.savez("b.npz", w1=ONES, b1=ONES)
    files = "a.npz", "b.npz"
    strip = "--strip-prefix", "module.", "--strip-prefix", "net."
    assert "a.npz holds 'labels', which is an object array" in command("diff", *files, *strip)[1]
    assert "try --strip-prefix" in command("diff", *files, "--exclude", "*labels")[1]
    assert list(rows(*files, *strip, "--exclude", "labels")) == ["b1", "w1"]
    assert list(rows(*files, *strip, "--include", "w*", "--include", "b?")) == ["b1", "w1"]
    assert list(rows(*files, *strip, "--include", "?1", "--exclude", "b*")) == ["w1"]


def test_a_tensor_without_a_name_finds_its_partner(rows, models):
    np.save("same.npy", ONES)
    assert rows("same.npy", "b.npz")["same"]["status"] == "same"
    assert list(rows("a.safetensors", "same.npy", "--include", "large")) == ["large"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--include", "smal"], "'smal' matches no tensor"),
        (["--exclude", "*"], "leaves no tensor"),
        (["--strip-prefix", "same", "--strip-prefix", "nan"], "two tensors of a.safetensors"),
        (["--rtol", "-1e-5"], "--rtol: '-1e-5' is not a number of 0 or more"),
        (["--atol", "nan"], "--atol"),
        (["--html", "absent/page.html"], "absent/page.html: No such file"),
        (["--html", "b.npz"], "in place of data"),
        (["--html", "."], "not a regular file"),
        (["third"], "unrecognized arguments: third"),
    ],
)
def test_bad_options(command, models, options, message):
    status, err = command("diff", *models, *options)
    assert status == 2
    assert message in err


def test_a_bad_file_leaves_an_earlier_page_as_it_was(command, models):
    Path("page.html").write_text("earlier")
    os.truncate("a.safetensors", 500)
    status, err = command("diff", *models, "--html", "page.html")
    assert status == 2
    assert "a.safetensors is cut off" in err
    assert Path("page.html").read_text() == "earlier"
    assert sorted(os.listdir()) == [*models, "page.html"]


def test_names_stay_text(command, rows):
    name = "[bold]é:smile:[/]\x1b[2J\nOK"
    save_file({name: ONES}, "a.safetensors")
    assert list(rows("a.safetensors", "a.safetensors")) == [name]
    assert "[bold]é:smile:[/]\\x1b[2J\\nOK" in command("diff", "a.safetensors", "a.safetensors")[1]
    assert "\\x1b[2J.npy does not exist" in command("diff", "\x1b[2J.npy", "a.safetensors")[1]


def test_the_table_names_the_files_of_folders(command):
    for side in "ab":
        Path(side, "2_Dense").mkdir(parents=True)
        for file in "model.safetensors", "2_Dense/model.safetensors":
            save_file({"w": ONES}, f"{side}/{file}")
        Path(side, "tf_model.h5").write_bytes(b"weights")
    status, out = command("diff", "a", "b")
    assert status == 0
    assert out.partition("; required")[0].splitlines()[-2:] == [
        "read: 2_Dense/model.safetensors, model.safetensors",
        "OK: 2 tensors: 2 same; skipped: tf_model.h5",
    ]
    Path("b/[bold]\x1b[2J\nOK\udcff.gguf").write_bytes(b"weights")
    status, out = command("diff", "a", "b")
    assert status == 1
    assert out.splitlines()[-1].partition("; required")[0] == (
        "INCOMPLETE: 2 tensors: 2 same; not read (compare separately, or --exclude): "
        "[bold]\\x1b[2J\\nOK\\udcff.gguf (expected); skipped: tf_model.h5"
    )
    save_file({"w": ONES + 1}, "b/2_Dense/model.safetensors")
    assert "DIFFERENT: 2 tensors: 1 different, 1 same; not read" in command("diff", "a", "b")[1]


def test_a_terminal_that_knows_only_ascii(monkeypatch):
    save_file({"poids_é": ONES}, "a.safetensors")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["diff", "a.safetensors", "a.safetensors"]) == 0
    assert b"poids_\\xe9" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("terminal", "delay", "shown"), [(True, 0, True), (True, 3600, False), (False, 0, False)]
)
def test_progress_is_for_long_runs_on_a_terminal(monkeypatch, models, terminal, delay, shown):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    assert main(["diff", *models]) == 1
    assert ("100%" in stderr.getvalue()) if shown else not stderr.getvalue()


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt, 130, "interrupted"), (MemoryError, 2, "out of memory")],
)
def test_a_run_that_is_stopped_writes_nothing(capsys, monkeypatch, models, error, status, message):
    def stop(*_, **__):
        raise error

    monkeypatch.setattr("akg_compare.verify.models.streaming.measure", stop)
    assert main(["diff", *models, "--html", "page.html"]) == status
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == list(models)


def test_help_version_and_usage(command):
    assert command("--version") == (0, f"akg-compare {ac.__version__}\n")
    assert "compare two tensor files" in command("--help")[1]
    assert "--strip-prefix" in command("diff", "--help")[1]
    assert command()[0] == command("differ")[0] == command("diff", "a.npy")[0] == 2
    assert "path is empty" in command("diff", "", "")[1]


def test_a_reader_that_has_gone_is_no_error(rows, models):
    rows(*models)  # compiles, so that the new process does not
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "akg_compare", "diff", *models],
            env=os.environ | {"PYTHONPATH": str(Path(ac.__file__).parents[1])},
            stdout=pipe,
            stderr=subprocess.PIPE,
        )
    assert (done.returncode, done.stderr) == (141, b"")
