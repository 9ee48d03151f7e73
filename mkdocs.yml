site_name: gradlens-otel
site_dir: build/site
use_directory_urls: false # so that the built site also opens from a folder
hooks: [scripts/site_files.py]
theme: {name: mkdocs, highlightjs: false}
markdown_extensions: [sane_lists]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Paths start from the repository's root.
nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Concepts: docs/concepts.md
  - Guides:
      - docs/frameworks.md
      - docs/distributed.md
      - docs/training.md
      - docs/alerts.md
      - docs/deployment.md
      - docs/restarts.md
      - docs/explain.md
      - docs/protection.md
      - docs/timing.md
      - docs/runs.md
      - docs/runbook.md
  - Reference:
      - docs/api.md
      - docs/commands.md
      - docs/settings.md
      - docs/incidents.md
      - docs/metrics.md
      - docs/migrating.md
      - examples/README.md
      - CHANGELOG.md
  - Developers:
      - CONTRIBUTING.md
      - docs/architecture.md
      - benchmarks/README.md
