"""The recipes of docs/codebases.md, each trained inside its codebase, in a venv of its own."""
