"""The inputs of `whynan precision`: files, folders, images, and random ones."""

from __future__ import annotations

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from whynan._precision.inputs import gather
from whynan._precision.libraries import load
from whynan._precision.slots import Slot
from whynan._refusal import RefusedError

F32, I64 = np.dtype("float32"), np.dtype("int64")
VECTOR = [Slot("x", F32, ("batch", 3))]
TEXT = [
    Slot("input_ids", I64, ("batch", "length"), limit=7),
    Slot("attention_mask", I64, ("batch", "length")),
]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(slots, given):
    with pytest.raises(RefusedError) as caught:
        gather(slots, given)
    return f"{caught.value.problem}; {caught.value.hint}"


def test_arrays_go_by_name_and_take_the_models_type():
    np.savez("in.npz", attention_mask=[[True, False]], input_ids=[[3.0, 4.0]], labels=[1])
    inputs = gather(TEXT, "in.npz")
    assert {name: (a.dtype, a.tolist()) for name, a in inputs.batches[0].items()} == {
        "input_ids": (I64, [[3, 4]]),
        "attention_mask": (I64, [[1, 0]]),
    }
    assert "no use for labels" in inputs.remark


def test_a_lone_array_needs_neither_a_name_nor_a_batch_axis():
    np.save("anything.npy", [1.0, 2.0, 3.0])
    for given in ("anything.npy", np.array([1, 2, 3]), {"x:0": [1, 2, 3]}):
        assert gather(VECTOR, given).batches[0]["x"].tolist() == [[1, 2, 3]]


def test_a_folder_holds_samples_or_one_file_for_each_input(tmp_path):
    for index in range(3):
        np.save(f"{index}.npy", np.full(3, index))
    inputs = gather(VECTOR, ".")
    assert inputs.batches[0]["x"][:, 0].tolist() == [0, 1, 2]
    assert inputs.samples == [["./0.npy", "./1.npy", "./2.npy"]]

    (tmp_path / "named").mkdir()
    np.save("named/input_ids.npy", [[5, 6]])
    np.save("named/attention_mask.npy", [[1, 0]])
    assert gather(TEXT, "named").batches[0]["input_ids"].tolist() == [[5, 6]]


def test_no_sample_is_lost_to_a_fixed_batch_size_or_to_its_length():
    batches = gather([Slot("x", F32, (2, 1))], np.arange(6).reshape(6, 1)).batches
    assert [batch["x"].ravel().tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]
    for length in (2, 3):
        np.savez(f"{length}.npz", input_ids=[[1] * length], attention_mask=[[1] * length])
    assert [batch["input_ids"].shape for batch in gather(TEXT, ".").batches] == [(1, 2), (1, 3)]


def test_a_large_folder_is_sampled_and_the_remark_says_so():
    for index in range(100):
        np.save(f"{index:03}.npy", np.full(3, index))
    inputs = gather(VECTOR, ".")
    assert inputs.batches[0]["x"][[0, -1], 0].tolist() == [0, 98]
    assert "64 of its 100 files" in inputs.remark


@pytest.mark.parametrize(
    ("slot", "shape", "red"),
    [
        (Slot("x", F32, (None, 3, 4, 6)), (2, 3, 4, 6), 1.0),
        (Slot("x", np.dtype("uint8"), (None, 4, 6, 3)), (2, 4, 6, 3), 255),
        (Slot("x", F32, (None, 1, 4, 6)), (2, 1, 4, 6), 76 / 255),
    ],
)
def test_images_take_the_models_layout(slot, shape, red):
    Image.new("RGB", (9, 7), "red").save("a.png")
    Image.new("L", (5, 5)).save("b.jpg")
    array = gather([slot], ".").batches[0]["x"]
    assert (array.shape, array.dtype) == (shape, slot.dtype)
    assert array[:, 0, 0, 0].tolist() == pytest.approx([red, 0])


def test_random_inputs_are_seeded_and_make_sense():
    slots = [
        *TEXT,
        Slot("position_ids", I64, ("batch", "length")),
        Slot("whole_mask", F32, ("batch", "length + 1")),
        Slot("image", F32, (None, 3, None, None)),
    ]
    inputs = gather(slots, None)
    arrays = inputs.batches[0]
    assert "random, from seed 0" in inputs.remark
    assert set(arrays["input_ids"].flat) == set(range(7))
    assert arrays["attention_mask"].sum(1).tolist() == [16, 12]
    assert arrays["position_ids"][1].tolist() == list(range(16))
    assert (arrays["whole_mask"].shape, arrays["image"].shape) == ((2, 17), (2, 3, 224, 224))
    assert np.array_equal(arrays["image"], gather(slots, None).batches[0]["image"])


@pytest.mark.parametrize(
    ("slots", "given", "words"),
    [
        (
            TEXT,
            {"ids": [[1]], "attention_mask": [[1]]},
            "needs 'input_ids' (int64 [batch, length])",
        ),
        (TEXT, {"input_ids": [[1.5]], "attention_mask": [[1]]}, "holds 1.5, which does not fit"),
        (VECTOR, np.full(3, 1e300), "holds 1e+300"),
        (VECTOR, np.array(["a", "b", "c"]), "of type <U1"),
        (VECTOR, np.ones((2, 4)), "has the shape [2, 4]"),
        (VECTOR, np.ones((0, 3)), "holds no samples"),
        ([Slot("x", F32, (1, 3, 8, 8))], np.ones((1, 8, 8, 3)), "transpose(0, 3, 1, 2)"),
        ([Slot("x", F32, None)], None, "cannot guess the shape"),
        (VECTOR, "absent.npz", "No such file"),
        (VECTOR, ".", "holds no .npy"),
    ],
)
def test_what_does_not_fit_is_refused(slots, given, words):
    assert words in refusal(slots, given)


def test_pickles_and_files_cut_short_are_refused(tmp_path):
    np.save("objects.npy", np.array([{}], object))
    assert "pickled" in refusal(VECTOR, "objects.npy")
    np.save("whole.npy", np.ones((2, 3)))
    np.savez_compressed("whole.npz", x=np.ones((2, 3)))
    Image.new("RGB", (9, 7), "red").save("whole.bmp")
    for suffix in ("npy", "npz", "bmp"):
        content = (tmp_path / f"whole.{suffix}").read_bytes()
        slots = [Slot("x", F32, (1, 3, 4, 4))] if suffix == "bmp" else VECTOR
        for length in range(0, len(content) - 4, 5):
            (tmp_path / f"cut.{suffix}").write_bytes(content[:length])
            assert f"cut.{suffix}" in refusal(slots, f"cut.{suffix}")


def test_a_missing_library_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(RefusedError) as caught:
        load("openvino")
    assert caught.value.hint == "pip install openvino"


@pytest.mark.slow
def test_openvino_loads_without_its_telemetry():
    code = (
        "import sys; from whynan._precision.libraries import load; load('openvino').Core();"
        "print([name for name in sys.modules if 'telemetry' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
