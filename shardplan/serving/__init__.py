"""The file boundary for serving: config.json becomes a shape, and deployments are read and written as YAML."""
