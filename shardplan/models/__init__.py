"""From a `model.source` to the model's config and graph, without torch wherever the answer is cached."""
