"""Where the parts are wired together: a device, an event loop, the pump and the public methods."""
