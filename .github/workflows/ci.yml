name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # clang-tidy checks what has changed, so it needs the history.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  stacks:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.9"
          update-environment: false
        id: oldest
      - name: Put Python 3.9 on the path, behind the default
        run: ln -s "${{ steps.oldest.outputs.python-path }}" /usr/local/bin/python3.9
      - name: Ask for the newest release of each library
        run: sed -i 's/==.*//' tests/stacks/requirements/newest.txt
      - run: make test-stacks
