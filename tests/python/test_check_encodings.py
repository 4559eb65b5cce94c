"""A file gives the same findings and the same repair, however its text is encoded."""

import subprocess
import sys

import numpy as np
import pytest

import whynan

ROWS = [f"{1 + row / 8},{row % 7},Тверь" for row in range(40)]


def table(rows):
    return "\r\n".join(["цена,вес,город", *rows, ""])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1251"])
def test_a_table_is_checked_and_repaired_in_its_own_encoding(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_bytes(table([*ROWS, "inf,3,Омск"]).encode(encoding))
    (finding,) = whynan.check("t.csv").findings
    place = finding["where"][0]
    name = r"\xf6\xe5\xed\xe0" if encoding == "cp1251" else "цена"
    assert (finding["rule"], place["line"], place["field"]) == ("input/infinite-cell", 42, name)
    command = [sys.executable, "-m", "whynan", "check", "--fix", "out.csv", "t.csv"]
    subprocess.run(command, capture_output=True, check=False)
    assert (tmp_path / "out.csv").read_bytes() == table(ROWS).encode(encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "windows-1251", "gbk", "utf-16"])
def test_names_in_xml_follow_its_declaration(tmp_path, encoding):
    text = f"""<?xml version="1.0" encoding="{encoding}"?>
        <annotation><filename>кот.jpg</filename><size><width>90</width><height>90</height></size>
        <object><name>кот</name>
        <bndbox><xmin>50</xmin><ymin>5</ymin><xmax>10</xmax><ymax>40</ymax></bndbox>
        </object></annotation>"""
    (tmp_path / "a.xml").write_bytes(text.encode(encoding))
    (finding,) = whynan.check(tmp_path / "a.xml").findings
    assert (finding["rule"], finding["where"][0]["sample"]) == ("label/swapped-corners", "кот.jpg")


def test_escapes_in_json_are_read_beside_bytes_that_are_not_utf8(tmp_path):
    (tmp_path / "a.json").write_bytes(
        b'{"images": [{"id": 1, "file_name": "\\u0061\\/caf\xe9.jpg", "width": 90, "height": 90}],'
        b'"annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [50, 5, -9, 9]}],'
        b'"categories": [{"id": 1}]}'
    )
    (finding,) = whynan.check(tmp_path / "a.json").findings
    assert finding["where"][0]["sample"] == r"a/caf\xe9.jpg"


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("name", ["größe", "цена"])
def test_a_field_of_an_array_keeps_its_name(tmp_path, name):
    np.save(tmp_path / "a.npy", np.array([(1.0,), (np.nan,)], dtype=[(name, "f4")]))
    (finding,) = whynan.check(tmp_path / "a.npy").findings
    assert finding["where"][0]["field"] == name
