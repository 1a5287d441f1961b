site_name: pipeclient
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src, .]
          options:
            extensions: [griffe_typingdoc, docs/griffe_extension.py]
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            heading_level: 3
            overloads_only: true
            filters:
              - "!^_"
              # Internal, although other modules of the packages use them.
              - "!^(config|copy_with_config|validate_type|register_listener|create_decorator)$"
              - "!^(raw_headers|check|wire|requires_datagrams)$"
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Client: [client.md, asyncio.md, threads.md, bulk.md, failures.md, pool.md]
  - Server: [server.md, peer-calls.md, health.md, deploying.md]
  - Both ends: [typed.md, streams.md, limits.md, security.md, observing.md]
  - Tools: [testing.md, cli.md]
  - Protocols: [layouts.md, codecs.md, redis.md, jsonrpc.md, udp.md, wire.md]
  - Reference: [api.md, architecture.md, performance.md]
