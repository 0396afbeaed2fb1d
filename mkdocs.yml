site_name: zarrloader
site_description: Train on data that does not fit in memory
site_dir: build/site
strict: true
hooks: [scripts/site_pages.py]

theme:
  name: material
  font: false
  icon:
    logo: material/cube-outline
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 4

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/images.md
      - tutorials/cells.md
      - tutorials/tables.md
      - tutorials/tokens.md
      - tutorials/weather.md
      - tutorials/volumes.md
  - Getting data in:
      - guides/recipes.md
      - guides/ingest.md
      - guides/tables.md
      - guides/labels.md
      - guides/hdf5.md
      - guides/media.md
      - guides/volumes.md
      - guides/recordings.md
      - guides/containers.md
      - guides/writing.md
      - guides/plugins.md
  - Training:
      - guides/manifests.md
      - guides/training.md
      - guides/frameworks.md
      - guides/sampling.md
      - guides/sequences.md
      - guides/patches.md
      - guides/statistics.md
      - guides/cloud.md
  - Getting data out:
      - guides/xarray.md
      - guides/results.md
      - guides/export.md
      - guides/erasing.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - format.md
      - benchmarks.md
      - changelog.md
  - Developing:
      - contributing.md
      - architecture.md
