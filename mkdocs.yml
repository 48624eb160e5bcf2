site_name: drmaapool
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Using it:
      - pool.md
      - options.md
      - resources.md
      - failures.md
      - checkpoints.md
      - dask.md
      - joblib.md
      - many-nodes.md
      - notebooks.md
      - command-line.md
      - migration.md
      - troubleshooting.md
  - Clusters:
      - backends.md
      - drmaa.md
      - network.md
      - job-info.md
      - extending.md
      - administrators.md
  - Reference:
      - api.md
      - benchmarks.md
      - architecture.md
      - contributing.md
