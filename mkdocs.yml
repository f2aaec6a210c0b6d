# `make docs` copies the pages to build/pages, in the same places as in the repository.
site_name: hilbert_head
docs_dir: build/pages
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [admonition, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - offline # The site, and its search, open from a folder with no server.
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false }
            filters: ["!^_"]
            separate_signature: true
            show_signature_annotations: true
            show_source: false
nav:
  - README.md
  - Train:
      - docs/pretraining.md
      - docs/fine-tuning.md
      - docs/vocabulary.md
      - docs/codebases.md
      - docs/heads.md
      - docs/wrapping.md
      - docs/scaling.md
  - Understand:
      - docs/bound.md
      - docs/method.md
      - docs/results.md
  - Look up:
      - docs/api.md
      - docs/reference.md
      - docs/state.md
      - docs/cli.md
  - Methods and full tables:
      - studies/README.md
      - studies/lean.md
      - studies/fine-tuning.md
      - studies/pretraining.md
      - benchmarks/README.md
      - integrations/README.md
  - CHANGELOG.md
  - CONTRIBUTING.md
