# The tools come from .venv, so their versions are those that CI uses. Run `scripts/setup dev` first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^rlhf/
        pass_filenames: false
      - id: imports
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^rlhf/
        pass_filenames: false
