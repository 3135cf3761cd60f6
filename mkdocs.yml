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
  - Arrays and tables:
      - sources.md
      - tables.md
      - shuffling.md
      - transforms.md
      - resuming.md
      - jit.md
  - Images and heavy rows:
      - images.md
      - records.md
      - workers.md
      - bad-rows.md
  - Language models:
      - language-models.md
      - mixing.md
      - cache.md
      - streams.md
  - Scale:
      - devices.md
      - remote.md
      - speed.md
  - Checking a run:
      - debugging.md
      - testing.md
  - Reference:
      - migration.md
      - guarantees.md
      - benchmarks.md
      - api.md
      - architecture.md
