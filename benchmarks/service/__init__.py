"""One web service, with its GPU work awaited in four ways, under load from other processes."""
