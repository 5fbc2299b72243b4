"""MiniLM over HTTP: aiogpu, mosec and LitServe, each with the model in one process."""
