"""One pass for each section of the spec that does not depend on the mesh."""
