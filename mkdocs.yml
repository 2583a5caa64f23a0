site_name: jbench
theme:
  name: material
  font: false  # The site fetches nothing from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - toc.integrate
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: white
      toggle: {icon: material/weather-night, name: Switch to the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: black
      toggle: {icon: material/weather-sunny, name: Switch to the light theme}
extra_css:
  - theme/extra.css
hooks:
  - docs/theme/hooks.py
exclude_docs: |
  theme/hooks.py
  __pycache__/
markdown_extensions:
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
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - verdicts.md
  - Tutorials:
      - tutorials/optimizer.md
      - tutorials/pure.md
      - guides/scripts.md
      - guides/changes.md
      - tutorials/export.md
  - Guides:
      - guides/ideas.md
      - guides/probes.md
      - guides/core.md
      - guides/language.md
      - guides/real-tracks.md
      - guides/data.md
      - guides/tracks.md
      - guides/baselines.md
      - guides/grids.md
      - guides/finished-runs.md
      - guides/notebooks.md
      - guides/paper.md
      - guides/scaling.md
  - Reference:
      - reference/cli.md
      - reference/api.md
      - reference/docstrings.md
      - reference/report.md
      - reference/protocol.md
      - reference/statistics.md
      - glossary.md
  - The evidence:
      - answer-key.md
      - calibration.md
      - grid-calibration.md
      - history-calibration.md
      - performance.md
      - replication.md
      - alternatives.md
  - Working on jbench:
      - architecture.md
      - contributing.md
