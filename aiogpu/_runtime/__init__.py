"""The public face: `Runtime`, its streams, and the default runtime of each loop."""
