site_name: jax-aclnn
theme:
  font: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Most functions get their signatures and docstrings when they are made.
            force_inspection: true
            extensions: [tools/docs_annotations.py]
            filters: ["!^_"]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
nav:
  - index.md
  - first-hour.md
  - torch.md
  - operators.md
  - npu.md
  - jax-tools.md
  - cost.md
  - generated.md
  - replay.md
  - sharding.md
  - using-operators.md
  - sharp-edges.md
  - define.md
  - ascend.md
  - performance.md
  - api.md
  - architecture.md
  - compiler.md
  - emulator.md
  - stored-format.md
