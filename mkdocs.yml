# `make docs` builds this. A broken link or anchor, or a page that nav lacks, is an error.
site_name: jax_deepnorm
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [scripts/site_files.py]
watch: [jax_deepnorm, notebooks, README.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/

theme:
  name: material
  font: false  # Or each reader's browser would fetch them from Google.
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - ipynb
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
            line_length: 88

nav:
  - Home: README.md
  - Using it:
      - docs/install.md
      - docs/fuse.md
      - docs/layers.md
      - docs/training.md
      - docs/recipe.md
      - docs/transforms.md
      - docs/backends.md
  - Notebooks:
      - notebooks/tour.ipynb
      - notebooks/deepnet.ipynb
  - Speed and accuracy:
      - docs/performance.md
      - docs/gpu.md
      - docs/ascend.md
      - docs/numerics.md
  - Reference:
      - docs/api.md
      - docs/api-layers.md
      - CHANGELOG.md
  - Working on the kernels:
      - CONTRIBUTING.md
      - docs/internals/architecture.md
      - docs/internals/fuse.md
      - docs/internals/arithmetic.md
      - docs/internals/gpu.md
      - docs/internals/cuda.md
      - docs/internals/ascend.md
