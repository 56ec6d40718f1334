site_name: minidx
site_description: Small, fixed-size neural nets in Python
site_dir: build/site
strict: true
hooks: [tools/site.py]
watch: [README.md, CHANGELOG.md, minidx]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/site.py]
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "!^set_.*_request$", "^__call__$", "^__rshift__$"]

nav:
  - Getting started:
      - Overview: index.md
      - tutorial.md
  - Guides:
      - tables.md
      - physics.md
      - sequences.md
      - control.md
      - game-evaluators.md
      - onnx.md
      - microcontrollers.md
      - debugging.md
      - recipes.md
  - Concepts:
      - typing.md
      - gradients.md
      - compiled-functions.md
      - training.md
      - tuples.md
      - custom-layers.md
      - precision.md
      - performance.md
      - architecture.md
  - Reference:
      - layers.md
      - losses.md
      - optimizers.md
      - configs.md
      - command-line.md
      - scikit-learn.md
      - clusters.md
      - export.md
      - other-tools.md
      - formats.md
      - cuda.md
      - CHANGELOG.md
