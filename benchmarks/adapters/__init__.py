"""One module for each runtime that is measured.

Each has `connect(path, url, variant, crash)`, an async context manager that yields an object with
`send(session, text)`, `resume(session)` and `load(session)`. With no `url` the model is scripted in the process.
`crash` selects the tools of the crash cases. The variant `guard` adds Outlast's plug-in, and then a run that has paused
returns "waiting".
"""
