"""What the launcher and its children agree on. `site/sitecustomize.py` has to repeat some."""

# The name under which a child imports this package.
ALIAS = "_whynan_boot"

# Names the run's private folder, which holds the journal.
FOLDER_VARIABLE = "WHYNAN_RUN_FOLDER"
OPTIONS_VARIABLE = "WHYNAN_RUN_OPTIONS"
# The launcher's descriptor of the journal as a path under /proc, a space, and the secret that the
# journal begins with. That path still leads to the journal once a cleaner has deleted it.
JOURNAL_VARIABLE = "WHYNAN_RUN_JOURNAL"

# Every process appends to the journal: "\nNAME KIND TEXT\t\n". Without the tab it is torn.
JOURNAL_NAME = "journal"
END_OF_RECORD = b"\t"

# The kinds of record. A process's later facts and report replace its earlier ones.
FACTS = "facts"  # A Python literal, because importing `json` would slow every process down.
REPORT = "report"  # JSON.
CAPSULE = "capsule"  # The next piece of the capsule that the report names, in base64.
IMAGE = "image"  # The `image_of` a process that whynan got into.


def image_of(pid: str) -> str:
    """Tells one started program from another. A fork inherits it, and `exec` changes it."""
    with open(f"/proc/{pid}/auxv", "rb") as file:  # It holds addresses, which are random.
        return file.read().hex()
