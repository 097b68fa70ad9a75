site_name: videoinfer
site_description: Run many vision models over many video streams.
site_dir: build/manual
# So that the built pages also open straight from the disk.
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/folders.md
      - guides/resume.md
      - guides/models.md
      - guides/accuracy.md
      - guides/datasets.md
      - guides/chain.md
      - guides/text.md
      - guides/search.md
      - guides/count.md
      - guides/traffic-study.md
      - guides/video.md
      - guides/pixelate.md
      - guides/cameras.md
      - guides/serve.md
      - guides/page.md
      - guides/publish.md
      - guides/alerts.md
      - guides/tables.md
      - guides/scale.md
      - guides/python.md
      - guides/hardware.md
      - guides/deploy.md
  - Reference:
      - reference/cli.md
      - reference/python.md
      - reference/lua.md
      - reference/http.md
      - reference/protocol.md
      - reference/models.md
      - reference/tasks.md
      - reference/heads.md
      - reference/families.md
      - reference/formats.md
      - reference/glossary.md
  - Behaviour in detail:
      - reference/sources.md
      - reference/reading.md
      - reference/live.md
      - reference/tracking.md
      - reference/counting.md
      - reference/search.md
      - reference/video.md
      - reference/clips.md
      - reference/publishing.md
      - reference/retention.md
      - reference/engines.md
      - reference/tensorrt.md
      - reference/jobs.md
  - caveats.md
  - performance.md
  - internals.md
