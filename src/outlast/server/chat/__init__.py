"""A chat front end: the UI message stream of the Vercel AI SDK, made from the journal."""
