"""What the verdict says beside the rows: the share that met, text, settings and unread data."""

import json
import pickle
import shlex

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main

NORM, LARGE = np.ones(8, "float32"), np.ones((8, 8), "float32")


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(["diff", *shlex.split(line)]), capsys.readouterr().out)


def test_a_packed_model_is_not_ok_by_its_norms(run):
    save_file({"norm": NORM, "q.qweight": np.ones((1, 8), "int32")}, "packed.safetensors")
    save_file({"norm": NORM, "q.weight": LARGE}, "source.safetensors")
    line = "packed.safetensors source.safetensors --ignore-missing"
    status, text = run(line)
    assert (status, "INCOMPLETE" in text) == (1, True)
    assert "11.11% of the elements were compared" in text
    assert "give --exclude the names that need not meet" in text
    found = json.loads(run(f"{line} --json")[1])
    assert (found["verdict"], found["share_compared"]) == ("INCOMPLETE", pytest.approx(1 / 9))
    status, text = run(f"{line} --exclude 'q.*'")
    assert (status, "100% of the elements" in text) == (0, True)


@pytest.mark.parametrize(("extra", "verdict"), [(0, "OK"), (8, "OK"), (9, "INCOMPLETE")])
def test_half_of_each_side_must_meet(extra, verdict):
    small, large = {"w": NORM}, {"w": NORM, "head": np.ones(extra)}
    for sides in (small, large), (large, small):
        result = ac.diff_all(*sides, ignore_missing=True)
        assert (result.verdict, result.share_compared) == (verdict, 8 / (8 + extra))
    assert ac.diff_all(small, large).share_compared is None


def test_text_in_memory_meets_that_of_a_file(tmp_path):
    state = {"w": torch.ones(2), "act": "relu", "dtype": torch.float16, "fused": None}
    state["label"] = np.array(["süß"])[0]
    torch.save(state, path := tmp_path / "state.pt")
    assert ac.diff_all(state, path).ok
    changes = {"act": "gelu", "dtype": torch.bfloat16, "fused": "no", "label": np.str_("sour")}
    for name, value in changes.items():
        result = ac.diff_all(state | {name: value}, path)
        assert [row.name for row in result.rows if not row.ok] == [name]
        assert ac.diff_all(state | {name: value}, path, exclude=name).ok


def test_a_setting_is_named_and_fails_only_an_exact_run(run):
    for name, theta in {"a": "1e4", "b": "5e5"}.items():
        save_file({"w": NORM}, f"{name}.safetensors", {"theta": theta, name: "its own"})
    result = ac.diff_all("a.safetensors", "b.safetensors", include="w")
    ((name, values),) = result.settings.items()
    assert (result.ok, values) == (True, ("1e4", "5e5"))
    assert f"settings differ: {name}" in repr(result)
    assert pickle.loads(pickle.dumps(result)).settings == result.settings
    status, text = run("a.safetensors b.safetensors --exact")
    assert (status, "give its name to --exclude" in text) == (1, True)
    assert f"{name} is '1e4', expected '5e5'" in text
    assert run(f"a.safetensors b.safetensors --exact --exclude {name}")[0] == 0


def test_python_is_told_all_that_the_command_is(run):
    for name, tail in {"a": b"one", "b": b"two"}.items():
        np.savez(f"{name}.npz", w=NORM)
        with open(f"{name}.npz", "ab") as file:
            file.write(tail)
    result = ac.diff_all("a.npz", "b.npz")
    (name,) = result.uncompared
    status, text = run("a.npz b.npz")
    assert (status, result.verdict) == (1, "INCOMPLETE")
    assert str(result).replace("exclude=", "--exclude") == text.rstrip()
    assert result.to_dict() == json.loads(run("a.npz b.npz --json")[1])
    assert ac.diff_all("a.npz", "b.npz", exclude=name).ok
    assert ac.diff_all("a.npz", "a.npz").ok


def test_a_result_from_before_these_fields_opens():
    result = ac.diff_all({"w": NORM}, {"w": NORM})
    for field in "uncompared", "settings", "is_exact", "share_compared", "wired", "unchecked":
        del vars(result)[field]
    assert pickle.loads(pickle.dumps(result)).to_dict()["verdict"] == "OK"


def test_the_table_counts_no_mismatch_that_gates_excuse():
    actual = {"near": LARGE * 1.001, "far": LARGE * 2}
    expected = dict.fromkeys(actual, LARGE)
    assert "64 (100%)" in str(ac.diff_all(actual, expected))
    text = str(ac.diff_all(actual, expected, min_snr=30))
    assert ("100%" in text, "axis 0" in text, "worst at" in text) == (False, False, True)
