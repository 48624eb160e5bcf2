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
  - tutorial.md
  - How to:
      - pool.md
      - status.md
      - records.md
      - resources.md
      - debugging.md
      - failures.md
      - checkpoints.md
      - pipelines.md
      - your-modules.md
      - containers.md
      - notebooks.md
      - dask.md
      - your-dask-cluster.md
      - joblib.md
      - ssh.md
      - several-clusters.md
      - many-nodes.md
      - migration.md
      - troubleshooting.md
      - extending.md
  - Reference:
      - options.md
      - limits.md
      - command-line.md
      - api.md
      - job-info.md
      - backends.md
      - drmaa.md
      - network.md
      - administrators.md
      - benchmarks.md
  - Development:
      - architecture.md
      - contributing.md
