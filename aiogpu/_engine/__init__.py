"""Joins the pump to an event loop: admission, held work, delivery and worker threads."""
