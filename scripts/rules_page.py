"""Print docs/rules.md, from what `whynan explain` says."""

from __future__ import annotations

from itertools import groupby

from whynan import _core

HEAD = """# Rules

`whynan explain RULE` tells what a rule means, how to confirm it and how to fix it. `--ignore` takes
a rule or a kind. `make format` writes this page from the same texts.
"""


def rules_page() -> str:
    reply = _core.parse_command([b"explain"])
    assert isinstance(reply, _core.Reply)
    rules = [line.split(maxsplit=1) for line in reply.text.splitlines()]
    page = HEAD
    for kind, of_kind in groupby(rules, lambda rule: rule[0].partition("/")[0]):
        page += f"\n## {kind}\n\n| rule | meaning |\n| --- | --- |\n"
        page += "".join(f"| `{rule}` | {summary} |\n" for rule, summary in of_kind)
    return page


if __name__ == "__main__":
    print(rules_page(), end="")
