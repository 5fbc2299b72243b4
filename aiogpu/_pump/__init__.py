"""The native part: the queue, the streams and the threads that drive them without the GIL."""
