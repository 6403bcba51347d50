"""What a rank holds during a step: a replay of the step over the sizes of its units and activations."""
