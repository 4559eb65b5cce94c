"""Every rule is in the catalog, and some test expects it."""

import re
from pathlib import Path

from whynan import _core

ROOT = Path(__file__).parents[2]


def catalog():
    return {line.split()[0] for line in _core.parse_command([b"explain"]).text.splitlines()}


def test_every_rule_that_is_defined_is_in_the_catalog():
    text = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.cc"))
    assert sorted(re.findall(r'\.id = "([a-z]+/[^"]+)"', text)) == sorted(catalog())


def test_every_rule_is_named_by_a_test():
    files = [*ROOT.glob("tests/cpp/**/*_test.cc"), *ROOT.glob("tests/python/test_*.py")]
    text = "".join(path.read_text("utf-8") for path in files)
    rules = catalog()
    assert len(rules) > 100
    assert rules - set(re.findall(r"\b[a-z]+/[a-z0-9-]+", text)) == set()
