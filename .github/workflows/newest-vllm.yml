name: newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Locks the newest release of everything, vLLM included, and runs the tests on that.
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [test-contracts, lint test-quick]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install uv && bash scripts/lock.sh && git diff requirements
      - run: make ${{ matrix.target }}
