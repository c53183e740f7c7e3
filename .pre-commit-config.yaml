# The tools come from the `dev` extra, so they are the ones that CI runs.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(hf_w8a8|hf_w8a8_cli|hf_w8a8_vllm|kernels)/
        pass_filenames: false
      - id: import-linter
        name: lint-imports
        entry: lint-imports
        language: system
        files: ^(hf_w8a8|hf_w8a8_cli|hf_w8a8_vllm|kernels)/
        pass_filenames: false
