- id: shardplan-check
  name: shardplan check
  description: Proves specs and plans without a GPU.
  entry: shardplan check
  language: python
  files: (^|[./])(shardplan\.(ya?ml|json)|plan\.json)$
  require_serial: true
