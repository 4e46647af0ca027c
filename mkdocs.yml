site_name: hirom_torch
site_description: Hierarchical classification in PyTorch, for when mistakes have unequal costs
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            extensions: [docs/examples_as_code.py]

exclude_docs: "*.py"

validation:
  omitted_files: warn
  anchors: warn

nav:
  - Start: index.md
  - Training a network:
      - own-network.md
      - image-project.md
      - lightning.md
  - From probabilities to answers:
      - decoding.md
      - penalties.md
      - comparing.md
      - scores.md
  - Letting fit choose:
      - training.md
      - texts.md
      - gene-function.md
      - files.md
  - Putting a model to work:
      - workflow.md
      - production.md
      - recipes.md
  - Reference:
      - reference.md
      - method.md
      - accuracy.md
      - speed.md
      - paper.md
      - development.md
