site_name: asyncdata
theme: readthedocs
hooks: [docs/site_hooks.py]
exclude_docs: site_hooks.py
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            docstring_options: { warnings: false } # Options that arrive as **options are documented by name.
nav:
  - index.md
  - tutorial.md
  - Guides: [shuffling.md, media.md, language-models.md, distributed.md, steps.md, asyncio.md, trainers.md, speed.md, inspecting.md, migration.md]
  - Data: [storage.md, datasets.md, formats.md, tables.md, records.md, writing.md]
  - Reference: [operators.md, states.md, limits.md, reference.md]
  - Development: [architecture.md, contributing.md]
