site_name: hf_w8a8
# It holds links to the pages, so that their own links work both on the site and in the repository.
docs_dir: manual
exclude_docs: __pycache__/
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: { show_root_heading: true, show_source: false, show_bases: false }
nav:
  - Home: README.md
  - Guides:
      - docs/usage.md
      - docs/bitsandbytes.md
      - docs/generation.md
      - docs/encoders.md
      - docs/vision.md
      - docs/internlm.md
      - docs/internvl.md
      - docs/tower-alone.md
      - docs/lora.md
      - docs/calibration.md
      - docs/big-models.md
      - docs/converting.md
      - docs/serving.md
      - docs/vllm.md
  - Reference:
      - docs/api.md
      - docs/cli.md
      - docs/checkpoints.md
      - docs/models.md
      - docs/gpus.md
      - docs/versions.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/new-family.md
      - CONTRIBUTING.md
