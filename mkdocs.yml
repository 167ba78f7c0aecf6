# `make docs` builds this into site/, which opens from disk and loads nothing from the network.
site_name: marl-replay
site_description: Replay memory for multi-agent reinforcement learning on PettingZoo
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# In a strict build, a warning is an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [.ci/site.py]
watch: [README.md, marl_replay]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The anchors that git hosts make.

# There is no search, since a browser does not run it on pages that are opened from disk.
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # It reads the source, so no trainer needs to be installed.
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__(len|getitem|call)__$"]
            group_by_category: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_attribute_values: false
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - tutorial.md
      - training.md
      - cli.md
      - migrating.md
  - Guides:
      - recording.md
      - semantics.md
      - sampling.md
      - on-policy.md
      - offline.md
      - saving.md
      - device.md
      - processes.md
      - distributed.md
      - trainers.md
      - classic-buffers.md
  - API reference:
      - Overview: api.md
      - api/recording.md
      - api/store.md
      - api/samplers.md
      - api/options.md
      - api/batch.md
      - api/export.md
      - api/integrations.md
      - api/buffers.md
      - api/distributed.md
  - Measurements:
      - performance.md
      - results.md
  - Inside:
      - architecture.md
      - kernels.md
      - protocol.md
      - format.md
      - CONTRIBUTING.md
