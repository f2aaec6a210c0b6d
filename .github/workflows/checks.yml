name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch: # By hand, this runs every test on every version.

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(github.event_name == 'workflow_dispatch' && '["test-all"]' || '["lint docs", "test", "test-versions"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: | # The last one becomes python3.
            3.13
            3.11
      - run: make ${{ matrix.target }}
