# Run `make lint` once first: it installs ruff and mypy.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: python
        additional_dependencies: [clang-format==23.1.5]
        types: [c++]
