site_name: jax_ema
site_description: Averaged model weights for JAX
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Start here: index.md
  - Guides:
      - Training: training.md
      - In your trainer: trainers.md
      - Several hosts: hosts.md
      - Saving and restoring: checkpoints.md
      - Changing a run: changing.md
      - Reading checkpoints: reading.md
      - Converting models: converting.md
      - Moving a run: resuming.md
      - Publishing: publishing.md
      - Which weights should I ship?: posthoc.md
      - Merging: merging.md
      - Coming from another library: coming-from.md
  - API:
      - jax_ema: api/jax_ema.md
      - checkpoint: api/checkpoint.md
      - pytorch: api/pytorch.md
      - posthoc: api/posthoc.md
      - schedules: api/schedules.md
      - presets: api/presets.md
  - Reference:
      - Command line: command-line.md
      - Rules and layers: rules.md
      - Optimizers and counters: optimizers.md
      - Supported layouts: layouts.md
      - Stored formats: formats.md
      - Benchmarks: benchmarks.md
      - Limits: limits.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            members_order: __all__
            merge_init_into_class: false
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            show_symbol_type_toc: true
            extensions: [docs/api/doctests.py]

exclude_docs: "*.py"
