"""Files that claim too much, and a world that changes under `whynan check`."""

import gzip
import json
import os
import pickle
import resource
import signal
import struct
import subprocess
import sys
import time
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

GIGABYTE = 1 << 30
COMMAND = [sys.executable, "-m", "whynan", "check"]
COCO = b'{"images": [{"id": 1, "file_name": "a.png"}], "annotations": ['


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*arguments, **options):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (GIGABYTE, GIGABYTE))

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = [*COMMAND, "--jobs", "2", *arguments]
    return subprocess.run(command, text=True, timeout=120, preexec_fn=cap_memory, **options)


def inflating(head, filler, megabytes=1100):
    """A gzip file of about a thousandth of its content."""
    return gzip.compress(head) + gzip.compress(filler * ((1 << 20) // len(filler))) * megabytes


def npy_of(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(64)


def png_of(width, height):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(99))) + chunk(b"IEND")
    )


def record_header(length):
    from tensorboard.summary.writer.record_writer import masked_crc32c

    stated = struct.pack("<Q", length)
    return stated + struct.pack("<I", masked_crc32c(stated))


def safetensors_of(size):
    header = json.dumps({"w": {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}})
    return struct.pack("<Q", len(header)) + header.encode() + bytes(64)


def aliases():
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    return "\n".join(["lr: 0.1", "batch_size: 8", "a0: &a0 [1]", *lines]).encode()


HOSTILE = {
    "deep.json": lambda: COCO + b"[" * 100_000 + b"]" * 100_000 + b"]}",
    "deep.config": lambda: b"model { ssd { num_classes: 1 } " + b"a { " * 100_000,
    "deep.yaml": lambda: b"lr: 0.1\nbatch_size: 8\nx: " + b"[" * 100_000,
    "deep.pkl": lambda: b"\x80\x04" + b"]" * 100_000 + b"a" * 99_999 + b".",
    "aliases.yaml": aliases,
    "claims.npy": lambda: npy_of((1 << 40, 1 << 10)),
    "claims.pkl": lambda: pickle.dumps(np.zeros(2))[:2] + b"\x8e" + struct.pack("<Q", 1 << 50),
    "claims.png": lambda: png_of(900_000, 900_000),
    "claims.safetensors": lambda: safetensors_of(1 << 45),
    "claims.tfrecord": lambda: record_header(1 << 60),
    "one-record.tfrecord.gz": lambda: inflating(record_header(2_000_000_000), b"\0"),
    "one-row.csv.gz": lambda: inflating(b"a,b\n" + b"1,2\n" * 50, b"7"),
    "open-quote.csv.gz": lambda: inflating(b"a,b\n" + b"1,2\n" * 50 + b'"', b"1,2\n"),
    "one-value.json.gz": lambda: inflating(COCO + b'{"segmentation": [[', b"1,"),
    "one-line.txt.gz": lambda: inflating(b"0 0.5 0.5 0.2 0.3\n" * 9000, b"1"),
    "one-element.xml.gz": lambda: inflating(b"<annotation><object><bndbox>", b"<a>"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_file_beyond_a_limit_is_refused_in_a_gigabyte(name):
    Path(name).write_bytes(HOSTILE[name]())
    done = check("--deep", name)
    assert done.returncode in (1, 2), done.stdout + done.stderr
    assert name in done.stdout
    assert "memory" not in done.stdout + done.stderr


def test_what_inflates_a_thousandfold_streams_through():
    with (
        zipfile.ZipFile("zeros.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as member,
    ):
        member.write(npy_of((300 << 20,))[:-64])
        for _ in range(1199):
            member.write(bytes(1 << 20))
        member.write(np.full(1 << 18, np.nan, "f").tobytes())
    assert "input/non-finite-element" in check("zeros.npz").stdout


def test_a_loop_of_links_is_walked_once():
    Path("data/inner").mkdir(parents=True)
    Path("data/inner/up").symlink_to("..")
    Path("data/self").symlink_to("self")
    Path("data/a.csv").write_text("a,b\n1,2\n3,inf\n5,6\n")
    done = check("data")
    assert (done.returncode, "table (1 file" in done.stdout) == (1, True)


def test_a_pipe_in_a_folder_is_not_waited_for():
    os.mkfifo("pipe")
    Path("a.csv").write_text("a,b\n1,2\n3,4\n5,7\n")
    assert check(".").returncode == 0


def test_a_closed_or_full_output_ends_cleanly():
    Path("a.csv").write_text("a,b\n1,2\n3,4\n5,7\n")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, open("/dev/full", "w") as full:
        for output in closed, full:
            done = check("--json", "-", "a.csv", stdout=output)
            assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
        assert [check("a.csv", stdout=output).returncode for output in (closed, full)] == [0, 2]


def has_read(process, size):
    return int(Path(f"/proc/{process.pid}/io").read_text().split()[1]) > size


@pytest.fixture
def amid_a_large_file():
    """A sparse checkpoint, far too large to be read before the test acts."""
    size = 1 << 36
    head = safetensors_of(size)[:-64]
    Path("model.safetensors").write_bytes(head)
    os.truncate("model.safetensors", len(head) + 4 * size)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, "model.safetensors"], **pipes) as process:
        while not has_read(process, 50 << 20):
            assert process.poll() is None
            time.sleep(0.01)
        yield process
        process.kill()


def test_a_file_that_shrinks_is_not_called_healthy(amid_a_large_file):
    os.truncate("model.safetensors", 1000)
    output, _ = amid_a_large_file.communicate(timeout=60)
    assert (amid_a_large_file.returncode, "shrank while it was read" in output) == (2, True)


def test_ctrl_c_ends_a_scan(amid_a_large_file):
    amid_a_large_file.send_signal(signal.SIGINT)
    output, _ = amid_a_large_file.communicate(timeout=60)
    assert (amid_a_large_file.returncode, output) == (130, "")


@pytest.mark.slow
def test_a_log_of_a_gigabyte_takes_under_200_megabytes():
    with open("train.log", "w") as log:
        log.writelines(f"step {n} loss {2 + n % 7 / 9:.4f} {'.' * 70}\n" for n in range(10_500_000))
        log.write("step 10500000 loss nan\n")
    assert Path("train.log").stat().st_size > 1e9
    program = """import whynan
print(whynan.check("train.log").findings[0]["where"][0]["step"])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))"""
    step, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    Path("train.log").unlink()
    assert (step, kilobytes < 200_000) == (10_500_000, True)


@pytest.mark.parametrize(("cell", "rules"), [("5", []), ("nan", ["input/missing-cell"])])
def test_a_very_wide_table_costs_no_more_than_its_cells(cell, rules):
    columns = range(300_000)
    with open("wide.csv", "w") as table:
        print(",".join(f"the_gene_number_{column}" for column in columns), file=table)
        for row in "1", cell, "20", "300":
            print(",".join([row] * len(columns)), file=table)
    done = check("--json", "-", "wide.csv")
    report = json.loads(done.stdout)
    assert [finding["rule"] for finding in report["findings"]] == rules
    assert (report["skipped"], report["read"]["files"][0]["items"]) == ([], 4)
