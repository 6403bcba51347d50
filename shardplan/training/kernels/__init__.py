"""Fast implementations of attention and the loss. Each gives the result of its plain formula."""
