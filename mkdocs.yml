site_name: jaxload
theme:
  name: material
  font: false
exclude_docs: /orders.py
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_bases: false
            docstring_options:
              warn_missing_types: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Guides:
      - shuffling.md
      - transforms.md
      - resuming.md
      - devices.md
      - jit.md
      - sources.md
      - remote.md
      - cache.md
      - language-models.md
      - streams.md
      - testing.md
      - speed.md
  - migration.md
  - guarantees.md
  - benchmarks.md
  - api.md
  - architecture.md
