"""What the launcher and its children agree on. `site/sitecustomize.py` has to repeat some."""

# The name under which a child imports this package.
ALIAS = "_whynan_boot"

# Names the private folder where each process leaves NAME.facts and, if it was watched, NAME.json.
FOLDER_VARIABLE = "WHYNAN_RUN_FOLDER"
OPTIONS_VARIABLE = "WHYNAN_RUN_OPTIONS"
# A Python literal, because importing `json` would slow every process down.
FACTS_SUFFIX = ".facts"
REPORT_SUFFIX = ".json"
